# Builds both images with buildah, as root, from the root of the repository. It needs no container engine.
#
# BASE names the base image. `stand-in` makes one with debootstrap, for a machine that reaches no registry.
# TORCH_INDEX names the package index that PyTorch comes from.
set -eu
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker

make_stand_in() {
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates,python-is-python3,python3-venv bookworm "$root" >/dev/null
    # As in Debian's slim images.
    rm -rf "$root"/var/cache/apt "$root"/var/lib/apt/lists/* "$root"/usr/share/doc "$root"/usr/share/locale \
        "$root"/usr/share/man
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env LANG=C.UTF-8 \
        --env SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt "$container"
    buildah commit --quiet --rm "$container" "$BASE"
}

set --
if [ "${BASE:-}" = stand-in ]; then
    BASE=localhost/wardround-stand-in
    buildah inspect --type image "$BASE" >/dev/null 2>&1 || make_stand_in
    # Such a machine often gets its packages from a mirror whose authority is private.
    set -- --volume /etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro
fi
[ -z "${BASE:-}" ] || set -- "$@" --build-arg "BASE=$BASE"
[ -z "${TORCH_INDEX:-}" ] || set -- "$@" --build-arg "TORCH_INDEX=$TORCH_INDEX"
case ${TORCH_INDEX:-} in
file://*) set -- "$@" --volume "${TORCH_INDEX#file://}:${TORCH_INDEX#file://}:ro" ;;
esac

for target in site coordinator; do
    buildah build --layers --file deploy/Dockerfile --target "$target" --tag "wardround-$target" "$@" .
done
buildah images --format '{{.Name}} {{.Size}}' | grep /wardround-
