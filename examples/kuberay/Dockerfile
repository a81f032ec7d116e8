# Build it from the root of a checkout, after `pip wheel --no-deps -w dist .`: raywei is not on PyPI.
FROM rayproject/ray:2.61.0-py311

COPY dist/raywei-*.whl /opt/wheels/
RUN pip install --no-cache-dir "ray[serve]==2.61.0" /opt/wheels/raywei-*.whl

COPY examples/kuberay/serve_app.py /opt/app/
ENV PYTHONPATH=/opt/app

# A number, because the kubelet cannot tell from a name that a user is not root.
USER 1000
