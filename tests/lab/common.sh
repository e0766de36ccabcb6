# shellcheck shell=bash
# Helpers for the scripts that drive the lab from the host.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
name=${LAB_NAME:-lab}
cache=${LAB_CACHE:-/var/tmp/kuryr-lab}
state=$cache/$name

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Prints the comment at the top of the script.
usage() {
    sed -n '2,/^$/s/^# \?//p' "$0" >&2
    exit 2
}

lab() { "$here/lab" "$@"; }

# The nodes that this lab was booted with, whatever LAB_NODES says now.
nodes() {
    local dir
    for dir in "$state"/node?; do
        [[ ! -d $dir ]] || echo "${dir##*/}"
    done
}

need_root() { ((EUID == 0)) || die "the lab makes namespaces and mounts: run this as root"; }

need_lab() {
    need_root
    [[ -e $state/ready ]] || die "the lab '$name' is not up: run '$here/lab up'"
}

# `lab down` deletes the directory of this name, so it must not be one that labs share.
[[ $name =~ ^[a-z0-9][a-z0-9-]*$ && ! $name =~ ^(image|kubernetes|extra)$ ]] ||
    die "LAB_NAME '$name' is not usable: take lower-case letters, digits and '-', but not image, kubernetes or extra"
