"""Every declared version of pyarrow takes the options that raywei gives its S3 client."""

import raywei
from testkit.fake_hub import FakeHub
from testkit.helpers import save, weights


def test_the_client_reaches_a_server_and_reports_its_refusal(tmp_path, monkeypatch):
    with FakeHub() as server:
        server.outage = 403
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("RAYWEI_REMOTE", f"s3://key:secret@bucket/raywei?{options}")
        report = raywei.load(save(tmp_path / "model", weights()), mode="required").report
        server.shutdown()
    assert report.outcome == "local_production"
    assert "remote_auth_failed" in [attempt.failure.code for attempt in report.attempts if attempt.failure]
