# Sourced by the shell scripts that need a virtual environment. environment.py does the work.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Prints the extra that suits this machine's NVIDIA driver and card, or nothing if there is none.
cuda_extra() {
    "${PYTHON:-python3}" "$root/scripts/environment.py" cuda_extra
}

# prepare FOLDER EXTRAS: installs cnnlab there, unless that is done already, and sets $python.
prepare() {
    python=$("${PYTHON:-python3}" "$root/scripts/environment.py" prepare "$@")
}
