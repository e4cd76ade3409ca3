import datetime
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import COMMAND, cli, sql, wait_for

import tilewright as tw
from tilewright.measure import cluster
from tilewright.targets.host import host_target

SPECS = ["matmul:24x40x32", "softmax:30x100"]


@pytest.fixture
def start(library, tmp_path):
    """Starts a command, and ends it with the test."""
    library("distributed")
    with ExitStack() as stack:

        def run(*arguments, command=COMMAND, **environment):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | environment
            process = stack.enter_context(
                subprocess.Popen([*command, *map(str, arguments)], env=environment, **options)
            )
            stack.callback(process.kill)
            return process

        yield run


def started(process, word):
    line = next((line for line in (process.stdout if word == "://" else process.stderr) if word in line), None)
    assert line, "it ended instead"
    return line.strip()


@pytest.mark.thorough
def test_a_campaign_survives_a_killed_worker_with_no_trial_lost_or_doubled(start, tmp_path):
    address, db = started(start("scheduler", "tcp://127.0.0.1:0"), "://"), tmp_path / "t.db"
    workers = [start("worker", address) for _ in range(2)]
    for worker in workers:
        started(worker, "offering")
    tw.tune(SPECS, db=db, trials=0, threads=1, quiet=True)
    campaign = start("tune", *SPECS, "--cluster", address, "--trials", 10, "--threads", 1, "--db", db)
    wait_for(lambda: sql(db, "SELECT count(*) FROM trials")[0][0] >= 4)
    workers[0].kill()
    assert campaign.wait(200) == 0, campaign.stderr.read()
    counts = "SELECT count(*), count(DISTINCT schedule), min(status), max(status) FROM trials GROUP BY key"
    assert sql(db, counts) == [(10, 10, "ok", "ok")] * 2
    assert sql(db, "SELECT count(*) FROM trials JOIN machines USING (machine) WHERE anchor_samples != '[]'") == [(20,)]
    assert all(tw.compile(spec, db=db, threads=1, strict=True).origin == "tuned" for spec in SPECS)


def failing(condition):
    """The command of a worker that has an error on the keys that meet a condition."""
    fault = f"station.check_memory = lambda key: 1 / (not ({condition}))"
    script = f"from tilewright.measure import station; {fault}; from tilewright.cli.main import main; main()"
    return [sys.executable, "-P", "-c", script]


@pytest.mark.thorough
def test_errors_on_a_worker_end_a_campaign_only_when_no_worker_can_measure(start, tmp_path, capsys):
    address, db = started(start("scheduler", "tcp://127.0.0.1:0"), "://"), tmp_path / "t.db"
    options = {"cluster": address, "db": db, "trials": 6, "threads": 1, "strategy": "random", "quiet": True}
    started(start("worker", address, command=failing("True")), "offering")
    with pytest.raises(tw.Error, match=r"no worker can measure .*ZeroDivisionError.*resumes"):
        tw.tune(SPECS, **options)
    capsys.readouterr()

    started(start("worker", address, command=failing("key.workload.flops > 1e6")), "offering")
    winners = tw.tune([*SPECS, "matmul:99x99x99"], **options)
    assert {row["workload"]: row["trials"] for row in winners} == dict.fromkeys(SPECS, 6)
    assert sql(db, "SELECT DISTINCT status FROM trials") == [("ok",)]
    warnings = capsys.readouterr().err
    assert warnings.count("cannot measure: ZeroDivisionError") == 2
    assert warnings.count("skipped matmul:99x99x99: it failed on every worker") == 1


def test_a_missing_target_or_another_version_gets_a_clear_message(start, monkeypatch):
    address = started(start("scheduler", "tcp://127.0.0.1:0"), "://")
    older = "from tilewright.measure import station; station.generator_digest = lambda: 'older'\n"
    command = [sys.executable, "-P", "-c", older + "from tilewright.cli.main import main; main()"]
    started(start("worker", address, command=command), "offering")
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 0)
    with pytest.raises(tw.Error, match=r"no worker offers cuda-sm_90 .*tilewright worker"):
        tw.tune(SPECS, cluster=address, target="cuda-sm_90")
    with pytest.raises(tw.Error, match=r"run Tilewright \S+older.*install the same"):
        tw.tune(SPECS, cluster=address)
    with pytest.raises(tw.Error, match="tcp://HOST:PORT"):
        tw.tune(SPECS, cluster="nowhere")


def certificate(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tilewright"), datetime.timedelta(1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + signed.public_bytes(pem))
    roles = ["CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"]
    return {f"DASK_DISTRIBUTED__COMM__TLS__{role}": str(path) for role in roles}


@pytest.mark.thorough
def test_tls_admits_those_with_the_certificate_and_the_workers_choose_the_target(start, library, tmp_path):
    library("cryptography")
    ours, stranger = certificate(tmp_path / "ours.pem"), certificate(tmp_path / "stranger.pem")
    address = started(start("scheduler", "tls://127.0.0.1:0", **ours), "://")
    target = f"{host_target().architecture.name}-generic"
    worker = start("worker", address, "--target", target, **ours)
    refused = start("tune", SPECS[0], "--cluster", address, **stranger)
    started(worker, "offering")
    assert target in cli("tune", SPECS[0], "--cluster", address, "--trials", 1, env=os.environ | ours).stdout
    assert refused.wait(100) == 2 and "cannot reach a scheduler" in refused.stderr.read()
