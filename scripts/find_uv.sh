# For other scripts to source. It puts uv on the PATH, and installs it in the user's cache if there is none.
export UV_SYSTEM_CERTS=1  # trust what the system trusts, as behind a company's proxy

tools=${XDG_CACHE_HOME:-$HOME/.cache}/lorafit/tools
PATH=$PATH:$tools/bin
if ! command -v uv >/dev/null; then
  # From the root folder, because here .python-version may ask pyenv for a Python that it lacks.
  # pip's warnings about root and about its own version are for installs into the system, which this is not.
  (cd / && PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check \
    --upgrade --target "$tools" uv) >&2
fi

python_312() {
  local pyenv
  for pyenv in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python; do
    [ -x "$pyenv" ] && echo "$pyenv" && return
  done
  echo 3.12  # uv finds one, or downloads one
}
