name: batchlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.15
  - pytorch>=2.11,<=2.16.0
  - torchvision<=0.29.2
  - numpy<3
  - matplotlib-base>=3.8,<3.12
  - jupyterlab>=4,<5
  - ipykernel<8
  - ipython<10
  - jupyter_client
  - ipywidgets>=7.7,<9
  - cloudpickle>=3
  - psutil
  - wrapt>=2
  - tqdm
  - platformdirs
  - traitlets
  - nbformat
  - nbclient
  - pytest>=8.4,<10
  - pytest-xdist
  - nbval>=0.11,<0.12
  - hypothesis
  - pip
  - pip:
      - -e .
