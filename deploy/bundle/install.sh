#!/bin/sh
# Installs wardround, with no network and no root: sh THIS_FILE FOLDER
# After the line `exit` comes a tar archive of wheels.
set -eu
python_version=@PYTHON_VERSION@ machine="@MACHINE@" archive_sha256=@SHA256@

refuse() {
    printf 'Error: %s\n%s\n' "$1" "$2" >&2
    exit 2
}

archive() {
    tail -n +@FIRST_LINE@ "$0"
}

[ $# = 1 ] || refuse "Name one folder to install into." "For example: sh $0 ~/wardround"
folder=$1
python=${PYTHON:-python$python_version}

[ "$(uname -sm)" = "$machine" ] ||
    refuse "This bundle is for $machine, and this machine is $(uname -sm)." "Make one on a machine like this one."
[ "$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$python_version" ] ||
    refuse "This bundle needs Python $python_version, and $python is not that, or is not installed." \
        "Name it in PYTHON, or make a bundle with this machine's Python: make bundle PYTHON=..."
[ -d "$folder/share/wardround" ] || [ -z "$(ls -A -- "$folder" 2>/dev/null)" ] ||
    refuse "$folder holds something else." "Name a new folder, or the one that wardround is installed in."
[ "$(archive | sha256sum)" = "$archive_sha256  -" ] ||
    refuse "$0 is damaged or cut short." "Copy it again, as a binary file."

# So that a service's user can run what root has installed.
umask 022
mkdir -p -- "$folder/share/wardround" 2>/dev/null && [ -w "$folder" ] ||
    refuse "Cannot write to $folder." "Name a folder of your own, or use sudo."
folder=$(CDPATH='' cd -- "$folder" && pwd)
# Beside the program, since /tmp is often small.
unpacked=$folder/unpacked
trap 'rm -rf "$unpacked"' EXIT
rm -rf "$unpacked"
mkdir "$unpacked"
echo "Installing in $folder. This takes a few minutes."
archive | tar -x --no-same-owner -C "$unpacked"

# Debian's Python comes without pip, so the bundle brings its own.
"$python" -I -m venv --without-pip "$folder"
set -- "$unpacked"/wheels/pip-*.whl
PIP_CONFIG_FILE=/dev/null "$folder/bin/python" -I "$1/pip" --isolated --disable-pip-version-check install --quiet \
    --no-index --no-deps --no-cache-dir --force-reinstall --root-user-action ignore "$unpacked"/wheels/*.whl
cp "$unpacked"/systemd/* "$folder/share/wardround"
echo "Installed. The command is $folder/bin/wardround"
exit
