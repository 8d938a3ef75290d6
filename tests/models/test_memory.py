import subprocess
import sys

import pytest

SCRIPT = """
import pathlib, numpy, surrogates
train = surrogates.load_fertility()[0]
X, y = train.iloc[:, :5].to_numpy(), train["cohort_fertility"]
queries = numpy.random.default_rng(0).uniform(X.min(0), X.max(0), (1_000_000, 5))
for model in [surrogates.IDW(), surrogates.RBFN(), surrogates.SGRBF(), surrogates.ClusteredGP()]:
    means = model.fit(X, y).predict(queries)
    numpy.testing.assert_allclose(model.predict(queries[-1:]), means[-1:], atol=1e-6)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_million_queries_fit_in_two_gibibytes():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 2 * 2**20
