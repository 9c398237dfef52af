# shrink.sh VENV: deletes what the libraries carry for their own developers, and what wardround never runs.
set -eu
venv=$1
du --summarize --block-size MB "$venv"
cd "$venv"/lib/python3*/site-packages

rm -r torch/include torch/test
# Importing torch fails without that one.
find torch/bin -mindepth 1 -maxdepth 1 ! -name torch_shm_manager -exec rm -r {} +
find . -type d -name tests -prune -exec rm -r {} +
# Flower would install apps with it. A site runs no code that it is sent.
rm -r uv uv-*.dist-info "$venv"/bin/uv "$venv"/bin/uvx

du --summarize --block-size MB "$venv"
