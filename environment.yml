# conda env create -f environment.yml
name: surrogates
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch-cpu>=2.5
  - gpytorch>=1.14
  - numpy>=2.0
  - scipy>=1.15
  - scikit-learn>=1.6
  - pandas>=2.2.2
  - matplotlib-base>=3.10
  - jupyterlab>=4.2
  - ipywidgets>=8.1
  - pygments>=2.17,<3
  - pip
  - pip:
      - --editable .
