#!/bin/sh
# Initializes the Compose stack's fleet once, so that a restart does not undo the owner's later changes.
set -eu
[ ! -e provisioned ] || exit 0
blockhfl init --chain http://chain:8545 --fund \
    --site site-1=site-1 --site site-2=site-2 --site site-3=site-3
for n in 1 2 3; do
    blockhfl enroll agent "agent-$n" --site "site-$n" --offline
done
blockhfl enroll sensor door --site site-1 --offline
blockhfl enroll reader siem --site site-1 --offline
touch provisioned
