from tools import traffic
from tools.files.readers import expand_capture_directories


def test_directory_expands_to_its_captures_and_reports_other_files(tmp_path, capsys):
    (tmp_path / "captures/day-2").mkdir(parents=True)
    (tmp_path / "tables").mkdir()
    captures = [tmp_path / "captures/a.pcap", tmp_path / "captures/day-2/dump"]
    for path in captures:
        traffic.Capture(traffic.attack("syn_scan").frames[:3]).write(path)
    for path in (tmp_path / "captures/notes.txt", tmp_path / "tables/rows.csv"):
        path.write_text("a,b\n")
    paths = expand_capture_directories([tmp_path / "captures", tmp_path / "tables"])
    assert paths == [*captures, tmp_path / "tables"]
    assert capsys.readouterr().err == f"{tmp_path / 'captures'}: files skipped as not captures: 1\n"
