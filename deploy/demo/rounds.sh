# The demo's rounds. With the same keys, a second run starts no new one.
set -eu

for site in north east; do
    wardround round start phantoms "$site/mri" --key "demo-$site"
done
wardround model show phantoms
