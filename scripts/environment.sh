# Sourced by the other scripts. It makes a virtual environment in the clone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Prints the extra that suits this machine's NVIDIA driver and card, or nothing if there is none.
cuda_extra() {
    local found
    found=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) ||
        return 0
    # CUDA 13 needs driver 580 and a card from Turing (7.5) on.
    awk -F, 'NR == 1 { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda13" : "cuda12" }' <<<"$found"
}

# prepare FOLDER EXTRAS: installs cnnlab there, unless that is done already, and sets $python.
prepare() {
    local folder="$root/$1" extras=${2%,} base=${PYTHON:-python3} wanted had
    python="$folder/bin/python"
    wanted="$root $extras $(cksum <"$root/setup.cfg")"
    [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "cnnlab needs Python 3.11 or later. Name one, as in PYTHON=python3.12 $0" >&2
        exit 2
    fi
    echo "Installing cnnlab${extras:+[$extras]} in $folder" >&2
    # Two CuPys spoil each other, and pip removes neither. So a change of CUDA starts afresh.
    had=$(grep -sEo '[ ,]cuda1[0-9] ' "$folder/installed" || true)
    if [ -n "$had" ] && [[ $wanted != *"$had"* ]]; then
        "$base" -m venv --clear "$folder"
    fi
    "$base" -m venv "$folder"
    "$python" -m pip install --quiet --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" >"$folder/installed"
}
