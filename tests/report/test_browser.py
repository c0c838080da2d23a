"""Reports as Chromium lays them out."""

import json
import os
import re
import shutil
import subprocess
import threading
from html import unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fairpca_spark.report import html
from tests.report.samples import JOBS, SPECIAL_FEATURE_NAMES, SPECIAL_LABELS, run_sample_job

pytestmark = pytest.mark.integration

CASES = {
    "two": (("high", "low"), None),
    "fifty": ([f"region {n}" for n in range(50)], None),
    "odd": (SPECIAL_LABELS, SPECIAL_FEATURE_NAMES),
}

# A report runs no script, so a page around it takes the measurements.
MEASUREMENT_SCRIPT = """<script>
const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
onload = () => {
  const measurements = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, texts = [...page.querySelectorAll("svg text")];
    const box = node => node.getBoundingClientRect(), plotBox = text => box(text.closest(".plot"));
    measurements[frame.name] = {
      title: page.title,
      standards: page.compatMode == "CSS1Compat",
      scripts: page.scripts.length,
      too_wide: page.documentElement.scrollWidth > frame.clientWidth,
      plots: [...page.querySelectorAll("svg")].filter(plot => box(plot).height > 100).length,
      clipped: texts.filter(t => box(t).left < plotBox(t).left || box(t).right > plotBox(t).right)
        .map(t => t.textContent),
      overlapping: texts.filter(a => texts.some(b => a != b && overlap(box(a), box(b)))).map(t => t.textContent),
      groups: [...page.querySelectorAll(".metrics bdi")].map(cell => cell.innerText),
    };
  }
  document.querySelector("pre").textContent = JSON.stringify(measurements);
};
</script><pre></pre>"""


@pytest.fixture(scope="module")
def browser_results(tmp_path_factory):
    """The measurements of each report, and any other paths that the browser requested."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on the PATH")
    pages = {
        f"/{job}-{case}": html.render_html(*run_sample_job(job, *CASES[case]), {}) for job in JOBS for case in CASES
    }
    frames = "".join(f'<iframe width=1000 name="{path}" src="{path}"></iframe>' for path in pages)
    pages["/"] = f'<link rel="icon" href="data:,">{MEASUREMENT_SCRIPT}{frames}'
    unexpected = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in pages:
                unexpected.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            command = [browser, *flags, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"]
            dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
        finally:
            server.shutdown()
    return json.loads(unescape(re.search("<pre>(.*)</pre>", dom)[1])), unexpected


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("job", JOBS)
def test_report_renders_without_clipping_or_requests(browser_results, job, case):
    measured, unexpected = browser_results
    page = dict(measured[f"/{job}-{case}"])
    assert unexpected == []
    assert {label for label in CASES[case][0] if label.isprintable()} <= set(page.pop("groups"))
    assert page == {
        "title": f"Fair PCA {job}",
        "standards": True,
        "scripts": 0,
        "too_wide": False,
        "plots": 2 if job == "sweep" else 1,
        "clipped": [],
        "overlapping": [],
    }
