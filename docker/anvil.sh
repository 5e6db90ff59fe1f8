#!/bin/bash
# Runs anvil with its state in the directory $1, and passes the other arguments to it.
# anvil truncates its state file at each save, so it loads chain.json and saves to dump.json.
set -eu
cd "$1"
shift
rm -f dump.json previous.json

promote_dump() {
    if [ -s "$1" ]; then
        sync "$1"
        mv "$1" chain.json
    fi
}

[ ! -s chain.json ] || set -- --load-state chain.json "$@"
anvil --dump-state dump.json "$@" &
anvil_pid=$!
trap 'kill "$anvil_pid"' TERM INT
while kill -0 "$anvil_pid" 2> /dev/null; do
    # A dump is complete once anvil has begun the next one.
    if [ -e dump.json ]; then
        promote_dump previous.json
        mv dump.json previous.json
    fi
    sleep 0.5 || true
done
wait "$anvil_pid"  # After a crash, this ends the script before an incomplete dump is promoted.
promote_dump previous.json
promote_dump dump.json
