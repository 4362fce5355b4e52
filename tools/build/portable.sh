# Installs the toolchain and libraries of the portable build, whose programs run on any x86-64 Linux
# with glibc 2.28. Sourced after setup.sh. Nothing here needs root.

# Raise the number with any change below. Bazel does not see a compiler's own headers change.
PORTABLE=$PLAIT_CACHE/manylinux_2_28-2
TARGET=x86_64-conda-linux-gnu
# The oldest that the nccl plugin supports, so that it asks nothing more of a driver or of NCCL.
CUDA_HEADERS=$PLAIT_CACHE/cuda-12.0-nccl-2.27-headers

# download_cuda_headers PYTHON
download_cuda_headers() {
  local wheels=$CUDA_HEADERS/wheels
  say "taking the headers of CUDA and NCCL from PyPI (a download of 350 MB) into $CUDA_HEADERS"
  PIP_ROOT_USER_ACTION=ignore "$1" -I -m pip install --quiet --no-deps --no-cache-dir --no-user --target "$wheels" \
    nvidia-cuda-runtime-cu12==12.0.146 nvidia-cuda-nvcc-cu12==12.0.140 nvidia-cuda-cccl-cu12==12.6.77 \
    nvidia-nccl-cu12==2.27.3 ||
    die 'to do without that, set PLAIT_PORTABLE=0, and PLAIT_CUDA_ROOT to a toolkit or to none'
  cp -r "$wheels"/nvidia/*/include "$CUDA_HEADERS" &&
    cp "$wheels"/nvidia_nccl*/licenses/License.txt "$CUDA_HEADERS/nccl.txt" && rm -r "$wheels"
}

# need_source NAME DIGEST IN_DEBIAN IN_GITHUB: prints the directory of a project's source. It comes from
# this machine's Debian mirror, or else from upstream. Those pack it differently, so DIGEST is of the files.
need_source() {
  local dir=$PORTABLE/sources/$1 mirror url found
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 2>/dev/null | grep -m 1 '^http.*/debian/$')
  mkdir -p "$dir"
  for url in ${mirror:+"${mirror}pool/main/$3"} "https://github.com/$4"; do
    curl --fail --silent --show-error --location --output "$dir.tar" "$url" && break
  done || die "cannot download the source of $1; PLAIT_PORTABLE=0 builds with this machine's libraries instead"
  (cd "$dir" && cmake -E tar xf "$dir.tar") || exit
  [[ -e $dir/CMakeLists.txt ]] || dir=$(echo "$dir"/*)
  found=$(cd "$dir" && find ./* -type f ! -name '.*' -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum)
  [[ $found == "$2  -" ]] || die "$url has the wrong checksum: $found"
  echo "$dir"
}

# build_static SOURCE PREFIX [CMAKE_FLAGS]
build_static() {
  say "compiling $1"
  cmake -S "$1" -B "$1/portable" -G Ninja -Wno-deprecated -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_PREFIX="$2" -DCMAKE_INSTALL_MESSAGE=NEVER "${@:3}" >/dev/null
  cmake --build "$1/portable" --target install -- --quiet
}

# unpacked PACKAGE: a conda package as it was published, with its notices and none of this machine's paths.
unpacked() {
  python -c 'import json, sys; print(json.load(open(sys.argv[1]))["link"]["source"])' "$PORTABLE/conda-meta/$1"-[0-9]*.json
}

# The libraries get new names, so that the loader never takes them for another UCX's, or the reverse.
# UCX's modules are left out: those for RDMA need a libibverbs that fits the machine.
bundle_ucx() {
  local name other library
  for name in ucm ucs uct ucp; do
    library=$1/lib$name-plait.so.0
    "$TARGET-strip" --strip-debug -o "$library" "$(unpacked ucx)/lib/lib$name.so.0"
    patchelf --set-soname "${library##*/}" "$library"
    for other in ucm ucs uct; do patchelf --replace-needed "lib$other.so.0" "lib$other-plait.so.0" "$library"; done
  done
}

install_portable() {
  # The first is set when pip builds in isolation, and the rest by an active conda environment.
  unset PYTHONPATH CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_PREFIX_PATH
  create_conda_prefix "$PORTABLE" gxx_linux-64=12.4 sysroot_linux-64=2.28 cmake=3 make ninja curl patchelf \
    python=3.10 pip setuptools libsodium=1.0.18 nlohmann_json=3.11 ucx=1.22 pip:auditwheel==6.8.2
  cd "$PORTABLE"
  export PATH=$PORTABLE/bin:$PATH CC=$TARGET-gcc CXX=$TARGET-g++
  local usr=$PORTABLE/$TARGET/sysroot/usr notices=$PORTABLE/bundled/notices source
  mkdir -p bundled/{notices,ucx} ucx/include

  # All that this file adds to GCC's own settings is a search path into this prefix, in every program.
  rm lib/gcc/$TARGET/*/specs
  # The rest of the prefix stays out of the compiler's sight, so that no shared library is linked by mistake.
  cp -r include/{sodium*,nlohmann} "$usr/include"
  cp lib/libsodium.a "$usr/lib"
  cp -r include/uc[mpst] ucx/include
  bundle_ucx bundled/ucx
  for name in libsodium nlohmann_json ucx; do
    cat "$(unpacked $name)"/info/licenses/* >"$notices/$name.txt"
  done
  cp share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION "$notices/libstdc++.txt"

  source=$(need_source gflags 5bf3d4ae982f6d15684877292b77b5acfec45eb819a776a69975a69441f0c231 \
    g/gflags/gflags_2.2.2.orig.tar.gz gflags/gflags/archive/v2.2.2.tar.gz)
  build_static "$source" "$usr" -DBUILD_gflags_nothreads_LIB=OFF -DREGISTER_INSTALL_PREFIX=OFF
  cp "$source/COPYING.txt" "$notices/gflags.txt"

  source=$(need_source googletest a444bdaff49331e3f1f4f612ad6a239ea52429ebdaf3e751d139fc8e870931af \
    g/googletest/googletest_1.12.1.orig.tar.gz google/googletest/archive/release-1.12.1.tar.gz)
  build_static "$source" "$usr" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG'
  cp "$source/LICENSE" "$notices/googletest.txt"

  source=$(need_source gloo 29de84cfd27c7ba80124d44c44e20a55346126a7f2377bdd63e982d166376b51 \
    g/gloo/gloo_0.0~git20231202.5354032.orig.tar.xz pytorch/gloo/archive/5354032ea08eadd7fc4456477f7f7c6308818509.tar.gz)
  build_static "$source" "$PORTABLE/gloo"
  cp "$source/LICENSE" "$notices/gloo.txt"

  source=$(need_source hwloc 571695504cd78af4ba047282eee35a30e210c218eb7321db639b1d3ecc4a5220 \
    h/hwloc/hwloc_2.9.0.orig.tar.bz2 open-mpi/hwloc/releases/download/hwloc-2.9.0/hwloc-2.9.0.tar.bz2)
  say "compiling $source"
  (cd "$source" && ./configure --quiet --prefix="$usr" --enable-static --disable-shared --with-pic \
    --disable-{io,libxml2,libudev,cairo} CFLAGS=-O2 && for part in include hwloc; do
    make --silent -j "$(nproc)" -C $part install || exit
  done) >/dev/null
  cp "$source/COPYING" "$notices/hwloc.txt"
  rm -r sources

  use_cuda_headers python
  cp "$CUDA_HEADERS/nccl.txt" "$notices"
}

# why_not_portable MODE: succeeds, with the reason, if the system's toolchain has to be used.
why_not_portable() {
  if [[ $(uname -m) != x86_64 ]]; then
    echo 'the portable toolchain is for x86-64'
  elif [[ ! -e $PORTABLE/.complete ]] && ! conda_tool >/dev/null; then
    echo 'there is no micromamba, mamba or conda to install the portable toolchain'
  elif [[ $1 == auto && (${PLAIT_GLOO_ROOT:-} == /* || ${PLAIT_MPI_ROOT:-} == /*) ]]; then
    echo "PLAIT_GLOO_ROOT or PLAIT_MPI_ROOT names a library of this machine's"
  else
    return 1
  fi
}

# use_cuda_headers PYTHON: so that a package has the nccl plugin, with or without a toolkit.
use_cuda_headers() {
  [[ -z ${PLAIT_CUDA_ROOT:-} ]] || return 0
  install_once "$CUDA_HEADERS" download_cuda_headers "$1"
  export PLAIT_CUDA_ROOT=$CUDA_HEADERS PLAIT_NCCL_ROOT=${PLAIT_NCCL_ROOT:-$CUDA_HEADERS}
}

# Installs it once, and sets the variables by which Bazel's repositories find it.
use_portable_toolchain() {
  # Bazel would add the last four to the compiler's own directories.
  unset PLAIT_CUDA_ROOT PLAIT_NCCL_ROOT CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH
  # In a shell of its own, since bash ignores `set -e` within a command whose status is tested.
  PLAIT_CACHE=$PLAIT_CACHE install_once "$PORTABLE" bash -euo pipefail -c \
    'source "$0/setup.sh"; source "$0/portable.sh"; install_portable' "$(dirname "${BASH_SOURCE[0]}")"
  use_cuda_headers "$PORTABLE/bin/python"
  export CC=$PORTABLE/bin/$TARGET-gcc AR=$PORTABLE/bin/$TARGET-ar PLAIT_PYTHON=$PORTABLE/bin/python \
    PLAIT_BUNDLED=$PORTABLE/bundled PLAIT_GLOO_ROOT=$PORTABLE/gloo PLAIT_UCX_ROOT=$PORTABLE/ucx PLAIT_MPI_ROOT=none
}
