#!/bin/sh
# Starts Mosquitto in a kit's broker directory. It would exit at every start if mosquitto.db were damaged, so that
# file is set aside first, and the gateway reports it.
set -u

is_database_damaged() {
    [ -s mosquitto.db ] || return 0
    # This broker loads the database, fails to listen, and exits without saving. So a busy port, a full disk or a bad
    # certificate is never taken for damage.
    output=$(printf 'user root\npersistence true\nlistener 0 /dev/null/socket\n' | mosquitto -c /dev/stdin 2>&1)
    case "$? $output" in
    134* | 139* | *"Couldn't open database"*) return 0 ;; # SIGABRT, SIGSEGV
    *) return 1 ;;
    esac
}

if [ -f mosquitto.db ] && is_database_damaged; then
    damaged_name=mosquitto.db.damaged-$(date -u +%Y%m%dT%H%M%S000000Z)
    mv mosquitto.db "$damaged_name" && touch "$damaged_name"
    echo "mosquitto.db is damaged, and is kept as $damaged_name." >&2
fi
exec mosquitto -c mosquitto.conf
