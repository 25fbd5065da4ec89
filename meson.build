project(
  'mlprune', 'c', 'cython',
  meson_version: '>=1.2',
  default_options: ['c_std=gnu11', 'buildtype=release'],
)

python = import('python').find_installation(pure: false)
compiler = meson.get_compiler('c')
kernel_directory = 'src/mlprune/_kernels'
libm = compiler.find_library('m', required: false)

openmp = dependency('openmp', language: 'c', required: get_option('openmp'))
if not openmp.found()
  warning('The compiler has no OpenMP: mlprune will run on one thread.')
endif

# The vector width and compiler flags of each instruction set. One set is selected at import.
instruction_sets = {'baseline': {'vector_bytes': 16, 'flags': []}}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': {'vector_bytes': 32, 'flags': ['-mavx2', '-mfma', '-mprfchw']},
    'avx512': {
      'vector_bytes': 64,
      'flags': ['-mavx512f', '-mavx512dq', '-mavx512vl', '-mfma', '-mprfchw'],
    },
  }
endif
simd_libraries = []
simd_defines = []
foreach set_name, instruction_set : instruction_sets
  if set_name not in get_option('instruction_sets')
    continue
  endif
  simd_defines += '-DHAS_' + set_name.to_upper()
  vector_bytes = instruction_set['vector_bytes']
  foreach real_bytes : [4, 8]
    simd_libraries += static_library(
      f'tile_@set_name@_@real_bytes@', kernel_directory / 'simd/tile.c',
      c_args: instruction_set['flags'] + [
        f'-DINSTRUCTION_SET=@set_name@', f'-DREAL_BYTES=@real_bytes@',
        f'-DVECTOR_BYTES=@vector_bytes@', '-ffp-contract=fast', '-fno-math-errno',
      ] + compiler.get_supported_arguments('-Wno-psabi'),
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
endforeach

cython_args = ['-I', meson.project_source_root() / 'src']
foreach directive : [
  'boundscheck=False', 'wraparound=False', 'cdivision=True', 'initializedcheck=False',
  'auto_pickle=False',
]
  cython_args += ['-X', directive]
endforeach

foreach module_name : [
  'active_pairs', 'arrow_strings', 'backprop', 'columns', 'directions', 'gather', 'gram',
  'hessian_statistics', 'integrated_gradients', 'jacobian_statistics', 'layers', 'losses', 'muon',
  'passes', 'per_row', 'piecewise', 'products', 'propagation', 'row_major', 'runtime',
  'table_encoding', 'thread_team', 'updates',
]
  sources = [kernel_directory / module_name + '.pyx']
  dependencies = [libm]
  libraries = []
  c_args = ['-fno-math-errno']
  # The other modules reach OpenMP and the SIMD kernels through this one.
  if module_name == 'runtime'
    sources += kernel_directory / 'simd/dispatch.c'
    dependencies = [openmp, libm]
    libraries = simd_libraries
    c_args += simd_defines
  endif
  python.extension_module(
    module_name, sources,
    cython_args: cython_args,
    c_args: c_args,
    include_directories: kernel_directory,
    dependencies: dependencies,
    link_with: libraries,
    subdir: 'mlprune/_kernels',
    install: true,
  )
endforeach

install_subdir(
  'src/mlprune', install_dir: python.get_install_dir(), exclude_directories: ['_kernels'],
)
python.install_sources(
  kernel_directory / '__init__.py', kernel_directory / 'threads.py', subdir: 'mlprune/_kernels',
)
