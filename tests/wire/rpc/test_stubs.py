import subprocess
import sys

from tests.support.environment import REPOSITORY_ROOT


def test_stubs_match_the_proto_file(tmp_path):
    outputs = [f"--{output_kind}_out={tmp_path}" for output_kind in ("python", "pyi", "grpc_python")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "wire/rpc/gateway.proto"],
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    generated_stubs = {path.name: path.read_text() for path in (tmp_path / "wire/rpc").iterdir()}
    assert len(generated_stubs) == 3
    assert generated_stubs == {name: (REPOSITORY_ROOT / "wire/rpc" / name).read_text() for name in generated_stubs}, (
        "run: make stubs"
    )
