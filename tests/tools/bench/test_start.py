import time

import pytest

from tests.support.environment import require_program
from tools.bench import start
from tools.bench.harness import mqtt_site, mqtt_traffic
from tools.errors import RunError

pytestmark = pytest.mark.slow


def test_restart_time_ends_at_an_alert_from_the_new_agent_process():
    require_program("mosquitto")
    with mqtt_site.run_site(mqtt_site.load_labeled_rows(0)) as (supervisor, load_generator):
        old_process = supervisor.processes[mqtt_site.AGENT_NAME]
        start_time = time.monotonic()
        seconds = start.create_restart_sampler(supervisor, load_generator)()
        assert 0 < seconds < time.monotonic() - start_time
        # The old process exited before the probe was sent, so only the new one can have scored it.
        probe_row_count = len(mqtt_traffic.generate_probe_rows())
        load_generator.wait_until(lambda: load_generator.status.scored == probe_row_count)
        assert (old_process.poll(), supervisor.processes[mqtt_site.AGENT_NAME].poll()) == (0, None)


def test_command_without_an_alert_is_rejected():
    with pytest.raises(RunError, match="did not print"):
        start.measure_time_to_output([*start.DETECT_COMMAND, "--help"], start.ALERT_MARKER)
