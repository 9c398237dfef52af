# site.sh FOLDER INVITATION_FILE: a demo site. It consents by itself, and adds no noise, which suits synthetic data only.
set -eu
folder=$1 invitation=$2

wardround site status >/dev/null 2>&1 || wardround site join "$(cat "$invitation")"
wardround site add "$folder" --study phantoms --name mri
wardround site approve --study phantoms --policy trusting --yes
exec wardround site run
