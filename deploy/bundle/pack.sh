# pack.sh WHEELS FOLDER: packs the folder WHEELS into one file in FOLDER, which installs them with no network.
# It is for this kind of machine, and for the version of Python that PYTHON names.
set -eu
wheels=$1 folder=$2
deploy=$(dirname "$0")/..
installer=$deploy/bundle/install.sh

version=$(basename "$wheels"/wardround-*.whl | cut -d - -f 2)
python_version=$("$PYTHON" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
bundle=$folder/wardround-$version-python$python_version-$(uname -m).run

staged=$(mktemp -d "$folder/staged-XXXXXX")
trap 'rm -rf "$staged"' EXIT
ln -s "$(realpath "$wheels")" "$staged/wheels"
ln -s "$(realpath "$deploy/systemd")" "$staged/systemd"
tar -c --dereference -f "$staged/archive" -C "$staged" wheels systemd

sed -e "s/@PYTHON_VERSION@/$python_version/" \
    -e "s/@MACHINE@/$(uname -sm)/" \
    -e "s/@SHA256@/$(sha256sum <"$staged/archive" | cut -d ' ' -f 1)/" \
    -e "s/@FIRST_LINE@/$(($(wc -l <"$installer") + 1))/" \
    "$installer" | cat - "$staged/archive" >"$staged/bundle"
mv "$staged/bundle" "$bundle"
sha256sum "$bundle"
