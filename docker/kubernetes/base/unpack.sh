#!/bin/sh
# Extracts the kit to the pod's volume once. Certificates are renewed on the volume, so the Secret becomes stale.
set -eu
[ ! -e kit ] || exit 0
rm -rf unpacking
mkdir -m 700 unpacking
tar -xzf /kit.tgz -C unpacking --strip-components 1
sync -f unpacking
mv unpacking kit
