import json

import pytest
from jsonschema import Draft202012Validator

import depara
from depara.schema import SCHEMA_FILE, generate_schema


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(SCHEMA_FILE.read_bytes()))


def test_the_shipped_schema_is_current(validator):
    Draft202012Validator.check_schema(validator.schema)
    assert validator.schema == json.loads(generate_schema()), "Run: python -m depara.schema"


def test_reports_validate(validator, unsafe_report):
    validator.validate(json.loads(unsafe_report.to_json()))


def test_the_report_of_a_check_validates(validator, reports):
    report = reports.make_ranking({"a": 1})
    validator.validate(json.loads(depara.check(report, baseline=report).to_json()))


@pytest.mark.parametrize(
    "invalid_fields",
    [{"schema_version": 99}, {"command": "similarity"}, {"ranking": [{"rank": 1}]}],
)
def test_a_corrupt_report_does_not_validate(validator, reports, invalid_fields):
    assert not validator.is_valid(
        json.loads(reports.make_ranking({"a": 1}).to_json()) | invalid_fields
    )
