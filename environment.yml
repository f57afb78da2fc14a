# conda env create -f environment.yml && conda activate pacgibbs
# While this environment is active, `make` uses it instead of creating .venv.
name: pacgibbs
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - c-compiler
  - cxx-compiler
  - make
  - pytorch>=2.11
  - torchvision>=0.26
  - numpy>=2.1
  - scipy>=1.14.1
  - pandas>=2.2.3
  - matplotlib-base>=3.9.2
  - cloudpickle>=3
  - filelock>=3.13
  - loky>=3.4
  - narwhals>=2
  - platformdirs>=4
  - tqdm>=4.66
  - distributed
  - dask-jobqueue
  - jupyterlab
  - papermill
  - nbval
  - pytest
  - pytest-xdist
  - hypothesis
  - scikit-learn
  - polars
  - pyarrow
  - ruff
  - mypy
  - pip
  - sphinx
  - myst-nb
  - furo
  - plotly
  - pip:
      - cuda-bindings; sys_platform == 'linux'
      - nvidia-cuda-nvrtc; sys_platform == 'linux'  # the tests compile the GPU's kernels
      - playwright
      - sphinx-mathjax-offline
      - --editable .
