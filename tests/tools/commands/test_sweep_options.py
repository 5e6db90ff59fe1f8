import shlex
from pathlib import Path

import click
import pytest

from tools.commands.federation import OUTPUT_OPTIONS, build_federate_job, federate
from tools.commands.studies import sweep
from tools.commands.sweep_options import build_sweep_jobs


def build_jobs(options):
    return build_sweep_jobs(sweep.make_context("sweep", ["rows.csv", *shlex.split(options)]))


def test_sweep_takes_every_option_of_federate_that_affects_the_result():
    federate_names, sweep_names = ({parameter.name for parameter in command.params} for command in (federate, sweep))
    assert federate_names - sweep_names == {"seed", *OUTPUT_OPTIONS} - {"out"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--seeds 0", [4, 8, 16]),
        ("--seeds 0 --vary alpha=1,2", [4, 4]),
        ("--seeds 0 --vary alpha=1,2 --agents 2-3", [2, 3, 2, 3]),
        ("--seeds 0 --vary agents=5,6", [5, 6]),
    ],
)
def test_agent_counts(options, expected):
    assert [sweep_job.job.plan.agents for sweep_job in build_jobs(options)] == expected


@pytest.mark.parametrize(
    ("options", "expected_commands"),
    [
        ("--vary preset=default,paper --epochs 2", ["--preset default --epochs 2", "--preset paper --epochs 2"]),
        ("--vary learning_rate='none, 0.5'", ["", "--learning-rate 0.5"]),
        ("--vary no-defence=off,on", ["", "--no-defence"]),
        ("""--vary 'drop=a,"a,b"' --keep c""", ["--drop a --keep c", "--drop a,b --keep c"]),
        ("--vary test=a.csv,b.csv", ["--test a.csv", "--test b.csv"]),
        ("--vary attackers=0,2 --attack noise", ["", "--attackers 2 --attack noise"]),
        ("--vary attack=none,scale --liars 1", ["", "--attack scale --liars 1"]),
        ("--partition-by site", ["--partition-by site"]),
    ],
)
def test_each_job_equals_that_of_the_federate_command(options, expected_commands):
    expected = [
        build_federate_job(federate.make_context("federate", ["rows.csv", "--seed", "3", *command.split()]))
        for command in expected_commands
    ]
    assert [sweep_job.job for sweep_job in build_jobs(f"{options} --seeds 3")] == expected
    assert expected[0].data_paths == (Path("rows.csv"),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vary colour=1,2", "'colour' is not an option that can vary. Choose from"),
        ("--vary out=a,b", "'out' is not an option"),
        ("--vary seed=1,2", "Use --seeds"),
        ("--vary alpha", "lacks a value"),
        ("--vary alpha=1,,2", "lacks a value"),
        ("--vary alpha=1,-2", "--vary alpha=-2: Invalid value for '--alpha'"),
        ("--vary no-defence=on,maybe", "'maybe' is not a valid boolean"),
        ("--vary alpha=1,2 --alpha 3", "conflicts with another value"),
        ("--vary alpha=1 --vary alpha=2", "conflicts with another value"),
        ("--vary agents=1,2 --agents 3", "conflicts with another value"),
        ("--vary alpha=1,2 --partition-by site", "Leave out --alpha"),
        ("--vary attack=noise,scale", "Give --attack together with"),
        ("--attackers 2", "Give --attack together with"),
        ("--agents 1-200 --seeds 0-99", "20,000 runs; the maximum is 10,000"),
    ],
)
def test_invalid_combination_is_rejected_before_any_run(options, message):
    with pytest.raises(click.UsageError) as error_info:
        build_jobs(options)
    assert message in error_info.value.format_message()
