"""Slips that the published mapper lets through stop the run, and sound mappings run."""

import json

import pytest

from tests.support.masks import list_as_asked
from tests.support.personal_data import EMAIL, PHONE, loaded, set_source, stream, users
from tests.support.project import Project
from tests.support.published_mapper import with_published_mapper
from tests.support.unruly import MAPPED, PAIR

pytestmark = pytest.mark.slow

NULL = "__NULL__"
HIDE = {"email_address": NULL}
SLIPS = [
    ({"users": {"email": "'withheld'"}}, "Did you mean 'email_address'?"),
    ({"users": {"social": "'redacted'"}}, "matches no column"),
    ({"users": {"mail": "fake.email()"}}, "matches no column"),
    ({"users": {"emailAddress": "'redacted'"}}, "Did you mean 'email_address'?"),
    ({"users": {"email": NULL}}, "Did you mean 'email_address'?"),
    ({"users": {"profile.phone": NULL}}, "cannot reach inside 'profile'"),
    ({"users": {"id": "id", "__else_": NULL}}, "Did you mean '__else__'?"),
    ({"users": {"id": "id", "__ELSE__": NULL}}, "Did you mean '__else__'?"),
    ({"*": HIDE, "users": {"ssn": NULL}}, "the later key 'users' replaces it"),
    ({"us*": HIDE, "*ers": {"ssn": NULL}}, "the later key '*ers' replaces it"),
    ({"people": HIDE}, "matches no stream"),
    ({"*": {"mail_to": NULL}}, "matches no column"),
]
SDK_LOADER = """
from singer_sdk import BatchSink, Target

class Sink(BatchSink):
    def process_batch(self, context):
        with open("received", "a") as file:
            print(list(context["records"]), file=file)

class Loader(Target):
    name, default_sink_class = "target-files", Sink

Loader.cli()
"""


@pytest.fixture
def project(project, published):
    with_published_mapper(project, published)
    project.messages = set_source(project, orders=stream(total=5), users=users())
    return project.save()


def mask(project, stream_maps):
    project.mapper["mappings"] = [{"name": "mask", "config": {"stream_maps": stream_maps}}]
    return project.save()


def refused(project, *words):
    """Run, and see that nothing is loaded but `orders`, which has no personal data."""

    def personal():
        return [
            line for line in loaded(project).splitlines() if "total" not in line and len(line) > 9
        ]

    before = personal()
    stderr = project.cli(*(words or MAPPED), ok=False).stderr
    assert personal() == before
    return stderr


@pytest.mark.parametrize(("stream_maps", "message"), SLIPS)
def test_a_slip_keeps_its_stream_from_loading(project, through_mapper, stream_maps, message):
    sent = json.dumps(through_mapper({"stream_maps": stream_maps}, project.messages["users"]))
    assert "fake" in str(stream_maps) or (EMAIL in sent and PHONE in sent)

    set_source(project, users=users())
    stderr = refused(mask(project, stream_maps))
    assert message in stderr
    assert "meltano.yml:" in stderr


@pytest.mark.parametrize(("stream_maps", "message"), SLIPS)
def test_a_slip_in_the_loaders_maps_stops_a_tap_with_no_catalog(project, stream_maps, message):
    project.tap["capabilities"] = ["state"]
    set_source(project, users=users())
    project.target["config"]["stream_maps"] = stream_maps
    stderr = project.save().cli(*PAIR, ok=False).stderr
    assert message in stderr
    assert not project.rows("users")


@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_misspelt_rule_that_hashes_its_column_is_refused_until_it_is_listed(project, has_catalog):
    if not has_catalog:
        project.tap["capabilities"] = ["state"]
    set_source(project, users=users())
    rules = {"emial": "md5(email_address)", "ssn_hash": "md5(ssn)", "ssn": NULL}
    rules |= {"user_key": "md5(str(id))", "domain": "email_address.split('@')[1]"}
    mask(project, {"users": rules})
    project.cli(*MAPPED, ok=False)  # Having run before must not excuse it.
    stderr = project.cli(*MAPPED, ok=False).stderr
    assert not project.rows("users")
    assert stderr.count("[hash-beside]") == 1
    assert "'emial' under 'users'" in stderr
    assert "'email_address' passes unchanged beside it" in stderr
    list_as_asked(project.tap, stderr)
    assert project.tap["annotations"]["dagster"]["unmatched"] == ["users.emial"]
    assert "warning" not in project.save().cli(*MAPPED).stderr
    assert project.rows("users")


@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_sound_mapping_runs(project, has_catalog):
    if not has_catalog:
        project.tap["capabilities"] = ["state"]
    set_source(
        project, orders=stream(), events=stream(more={"additionalProperties": True}), users=users()
    )
    stream_maps = {
        "*": {"ssn": NULL},
        "users": {"ssn": NULL, "email_address": "md5(email_address)", "tenant": "'acme'"},
        "events": {"ssn": NULL, "ip": NULL},
        "of_another_tap": HIDE,
    }
    meant = [
        "*.ssn",
        "users.tenant",
        "events.ssn",
        "events.ip",
        "of_another_tap",
        "users",
        "events",
    ]
    project.mapper["annotations"] = {"dagster": {"unmatched": meant}}
    mask(project, stream_maps).cli(*MAPPED)
    assert project.rows("orders") == project.rows("events") == [{"id": 1}]
    [row] = project.rows("users")
    assert row.keys() == {"id", "email_address", "profile", "tenant"}
    assert row["email_address"] != EMAIL


def test_a_rename_in_one_of_a_globs_streams_stops_the_run_but_a_mere_loss_does_not(project):
    set_source(project, users=users(), user_logs=users(), orders=stream(total=5))
    mask(project, {"user*": HIDE, "orders": {"total": NULL}}).cli(*MAPPED)
    set_source(project, users=users(), user_logs=users())
    project.cli(*MAPPED)
    set_source(project, users=users(email_address=None, contact=EMAIL), user_logs=users())
    assert "Did you mean 'contact'?" in project.cli(*MAPPED, ok=False).stderr
    set_source(project, people=users(), user_logs=users())
    assert "'people' is new" in project.cli(*MAPPED, ok=False).stderr
    assert EMAIL not in loaded(project)
    assert (len(project.rows("users")), len(project.rows("user_logs"))) == (2, 4)


def test_a_source_that_renamed_a_stream_before_the_first_run(project):
    set_source(project, people=users(), orders=stream(total=5))
    stderr = refused(mask(project, {"users": HIDE, "orders": {"total": NULL}}))
    assert "the key 'users' of the mapping 'mask' matches no stream" in stderr
    assert project.rows("orders") == [{"id": 1}]


@pytest.mark.parametrize("has_catalog", [True, False])
def test_the_mapper_is_asked_for_the_names_that_it_makes(project, has_catalog):
    if not has_catalog:
        project.tap["capabilities"] = ["state"]
    set_source(project, users=users())
    first = {"flattening_enabled": True, "flattening_max_depth": 1, "flattening_separator": "_x_"}
    first["stream_maps"] = {"*": {"__alias__": "'-'.join([__stream_name__.title(), 'v2'])"}}
    words = ("run", "tap-shop", "first", "mask", "target-files")

    def masking(stream_maps):
        mask(project, stream_maps).mapper["mappings"].append({"name": "first", "config": first})
        return project.save()

    assert "Did you mean 'Users-v2'?" in refused(masking({"users": HIDE}), *words)
    assert "'profile' under" in refused(masking({"Users-v2": {"profile": NULL}}), *words)
    stderr = masking({"Users-v2": {"profile_x_phone": NULL}}).cli(*words).stderr
    assert "warning" not in stderr
    assert project.rows("Users-v2") == [{"id": 1, "email_address": EMAIL, "ssn": "078"}]

    schema, key, record = users(profile={"mobile": PHONE})
    schema["properties"]["profile"] = {
        "type": "object",
        "properties": {"mobile": {"type": "string"}},
    }
    set_source(project, users=(schema, key, record))
    assert "Did you mean 'profile_x_mobile'?" in refused(project, *words)


def test_transform_field_is_held_to_the_same_rules(project):
    rule = {"tap_stream_name": "users", "field_id": "email_address", "type": "HASH"}
    mapper = project.plugin("transform-field", "", pip_url="pipelinewise-transform-field==2.3.0")
    mapper["executable"] = "transform-field"
    mapper["mappings"] = [{"name": "mask", "config": {"transformations": [rule]}}]
    project.document["plugins"]["mappers"] = [mapper]
    set_source(project, **{"public-users": users()})
    assert "Did you mean 'public-users'?" in refused(project.save())

    rule["tap_stream_name"] = "public-users"
    assert "warning" not in project.save().cli(*MAPPED).stderr
    assert len(project.rows("public-users")[0]["email_address"]) == 64


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (("public-users", users()), "Did you mean 'public-users'?"),
        (("people", users()), "Did you mean 'people'?"),
        (("users", users(email_address=None, contact=EMAIL)), "Did you mean 'contact'?"),
    ],
)
def test_a_tap_that_sends_other_names_than_its_catalog_is_stopped(project, sent, message):
    set_source(project, {"users": sent}, users=users())
    assert message in refused(mask(project, {"users": HIDE}))


def test_a_plugin_that_would_ignore_its_maps_is_refused(project):
    venv = project.root / ".meltano/loaders/target-files/venv"
    project.target["pip_url"] = "target-files"
    project.target["config"]["stream_maps"] = {"*": HIDE}
    (packages := venv / "lib/python3/site-packages").mkdir(parents=True)
    words = (*PAIR, "--no-install")
    assert "not built on the Singer SDK" in refused(project.save(), *words)
    (packages / "singer_sdk-0.36.1.dist-info").mkdir()
    assert "globs came with 0.37" in refused(project, *words)

    project.target["config"]["stream_maps"] = {"*": {"ssn": "'unknown'"}}
    assert "globs came with 0.37" in refused(project.save(), *words)
    project.target["config"]["stream_maps"] = {"*": {"__key_properties__": ["id"]}}
    project.target["executable"] = str(project.root / "bin/target")
    assert "globs came with 0.37" in project.save().cli(*words).stderr


def test_batch_files_that_a_real_loader_would_load_unmapped_are_refused(project, sdk_python):
    project.write("bin/target", f"#!{sdk_python}\n{SDK_LOADER}")
    project.target["config"]["stream_maps"] = {"users": HIDE}
    schema, record = project.messages["users"]
    project.write("rows.jsonl", json.dumps(record["record"]))
    batch = {"type": "BATCH", "stream": "users", "encoding": {"format": "jsonl"}}
    messages = [schema, {**batch, "manifest": [(project.root / "rows.jsonl").as_uri()]}]
    source = json.loads((project.root / "source.json").read_text())
    project.write("source.json", json.dumps({**source, "messages": {"users": messages}}))

    assert "as batch files" in project.save().cli(*PAIR, ok=False).stderr
    assert not project.lines("received")
    project.cli("invoke", "target-files", input="".join(f"{json.dumps(m)}\n" for m in messages))
    assert EMAIL in project.lines("received")[0]


def test_a_published_taps_own_maps_are_checked_and_followed(example):
    [tap] = example.document["plugins"]["extractors"]
    example.document["plugins"]["loaders"] = [loader := example.loader("target-files")]
    loader["executable"] = str(Project(example.root.parent / "standins").root / "bin/target")
    words = ("run", tap["name"], "target-files", "--skip-mappings")
    del example.document["jobs"], example.document["schedules"]

    tap["config"]["stream_maps"] = {"*": {"email": NULL}, "customers": {"city": NULL}}
    stderr = example.save().cli(*words, "--no-state-update", ok=False).stderr
    assert "the later key 'customers' replaces it" in stderr
    assert (len(example.rows("customers")), "@" in loaded(example)) == (0, False)
    tap["config"]["stream_maps"]["customers"] |= {"email": "md5(email)", "__alias__": "people"}
    assert "warning" not in example.save().cli(*words).stderr
    assert len(example.rows("people")) == 10
    assert "@" not in loaded(example)


def test_a_published_tap_runs_without_a_held_stream_that_its_own_maps_give_a_key(example):
    [tap] = example.document["plugins"]["extractors"]
    example.document["plugins"]["loaders"] = [loader := example.loader("target-files")]
    loader["executable"] = str(Project(example.root.parent / "standins").root / "bin/target")
    del example.document["jobs"], example.document["schedules"]
    tap["config"]["stream_maps"] = {"customers": {"Email": NULL, "__key_properties__": ["city"]}}

    failed = example.save().cli("run", tap["name"], "target-files", "--skip-mappings", ok=False)
    assert "Did you mean 'email'?" in failed.stderr
    assert example.rows("products")
    assert "@" not in loaded(example)
