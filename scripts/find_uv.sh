# For other scripts to source. It puts uv on the PATH, and installs it in the user's cache if there is none.
export UV_SYSTEM_CERTS=1  # trust what the system trusts, as behind a company's proxy

tools=${XDG_CACHE_HOME:-$HOME/.cache}/lorafit/tools
PATH=$PATH:$tools/bin
if ! command -v uv >/dev/null; then
  # From the root folder, because here .python-version may ask pyenv for a Python that it lacks.
  # pip warns of root, of its own version and of its settings, which is worth reading only if it fails.
  pip_said=$(cd / && python3 -m pip install --quiet --upgrade --target "$tools" uv 2>&1) || {
    printf '%s\nCould not install uv with pip. Put uv on the PATH, and run this again.\n' "$pip_said" >&2
    exit 1
  }
fi

python_312() {
  local pyenv
  for pyenv in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python; do
    [ -x "$pyenv" ] && echo "$pyenv" && return
  done
  echo 3.12  # uv finds one, or downloads one
}
