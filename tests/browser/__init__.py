"""Tests in a real JupyterLab and a real Chromium. `jupyterlab.py` shows how to write one."""
