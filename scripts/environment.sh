# Sourced by the other scripts. `prepare EXTRAS` leaves jaxerm installed in $venv, and does
# nothing when that was already done for the present pyproject.toml and C++ sources.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${JAXERM_VENV:-$root/.venv}

prepare() {
    local extras=${1:-} python=${PYTHON:-python3}
    local stamp=$venv/installed-${extras:-base} wanted
    wanted="$root $(cat "$root"/{pyproject.toml,setup.py,jaxerm/_native/src/{,*/}*.*} | cksum)"
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "jaxerm needs Python 3.11 or later; name one with PYTHON=..." >&2
        exit 1
    fi
    echo "Installing jaxerm and its dependencies in $venv ..." >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" >"$stamp"
}
