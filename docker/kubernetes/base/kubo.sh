#!/bin/sh
# Runs Kubo offline, with its API on the site's loopback interface only.
set -eu
export IPFS_TELEMETRY=off
[ -e "$IPFS_PATH/config" ] || ipfs init --profile test
# After a crash, this stale file would direct the following commands to a daemon that is not running.
rm -f "$IPFS_PATH/api"
ipfs config --json AutoConf.Enabled false
ipfs config --json AutoTLS.Enabled false
ipfs config Addresses.API /ip4/127.0.0.1/tcp/5001
# Garbage collection starts at 90% of StorageMax, whose default of 10 GB exceeds the volume.
ipfs config Datastore.StorageMax 3GB
exec ipfs daemon --offline --enable-gc
