# shellcheck shell=bash
# What scripts/install-python and scripts/build-wheel have in common.

# Makes the virtual environment unless it exists, and installs the build tools in it.
#
# An isolated build would get new paths for its tools and its files each time. With fixed ones, the
# second of the two scripts finds most of its objects in the compiler cache, if there is one.
# usage: prepare_build ENVIRONMENT
prepare_build() {
  [[ -d $1 ]] || python3 -m venv "$1"
  [[ -x $1/bin/uv ]] || "$1/bin/python" -m pip install --quiet uv
  "$1/bin/uv" pip install --quiet --python "$1" --group wheel

  export SKBUILD_BUILD_DIR=$PWD/build/python-package
  rm -rf "$SKBUILD_BUILD_DIR"
  if command -v ccache >/dev/null; then
    export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  fi
}
