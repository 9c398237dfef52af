# setup.sh DATA INVITATIONS: the coordinator's first steps in the demo. A second run changes nothing.
set -eu
data=$1 invitations=$2

if [ ! -f "$data/study.toml" ]; then
    python -c 'import pathlib, sys; from wardround_cli.demo.phantoms import write_phantom_study as write
write(pathlib.Path(sys.argv[1]))' "$data"
fi
wardround study show phantoms >/dev/null 2>&1 || wardround study create "$data/study.toml"
wardround study add-labels phantoms "solid mass" cyst "ring lesion"
for site in north east; do
    [ -s "$invitations/$site" ] || wardround invite "$site" >"$invitations/$site"
done
