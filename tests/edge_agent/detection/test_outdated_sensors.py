from edge_agent.detection.outdated_sensors import OutdatedSensorTracker
from edge_agent.status import encode_status
from wire.messages.decoding import decode_json
from wire.messages.status import MAX_OUTDATED_SENSORS, MAX_STATUS_BYTES, StatusMessage


def test_outdated_sensor_is_logged_once_and_listed_until_it_has_all_columns(caplog):
    tracker = OutdatedSensorTracker()
    for _ in range(3):
        tracker.record_batch("door", ["app.protocol"])
        tracker.record_batch("roof", [])
    (message,) = caplog.messages
    assert "'door' is too old for some detections" in message and tracker.names == ("door",)
    tracker.record_batch("door", [])
    assert tracker.names == ()


def test_status_stays_valid_with_many_long_sensor_names():
    tracker = OutdatedSensorTracker()
    for index in range(1000):
        tracker.record_batch(f"{index}-" + "\x01" * 1000, ["app.protocol"])
    payload = encode_status(StatusMessage(True, outdated_sensors=tracker.names))
    assert len(decode_json(payload, StatusMessage, MAX_STATUS_BYTES).outdated_sensors) == MAX_OUTDATED_SENSORS
