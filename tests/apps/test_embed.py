"""From events to vectors."""

import json
import shlex
import sys
from collections import Counter
from datetime import UTC, datetime

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ucan_dist
from ucan_dist import InputError, cli
from ucan_dist.apps.embed import histories, spill, training, walks
from ucan_dist.apps.embed.times import as_seconds
from ucan_dist.config import Config
from ucan_dist.data.lookup import KeyIndex
from ucan_dist.data.plan import plan_files

QUICK = {"epochs": 1, "dimension": 8}
ITEMS = pd.DataFrame(
    {"item": [f"m {number}" for number in range(120)], "kind": [f"k{number % 6}" for number in range(120)]}
)
ITEMS["domain"] = np.repeat(["01", "São Paulo"], 60)


@pytest.fixture(scope="module")
def events():
    """Each user stays in one domain, and with one kind four times in five."""
    rng = np.random.default_rng(0)
    user = rng.integers(400, size=4_000)
    kind = np.where(rng.random(len(user)) < 0.8, user // 2 % 6, rng.integers(6, size=len(user)))
    item = 60 * (user % 2) + 6 * rng.integers(10, size=len(user)) + kind
    times = rng.integers(1_700_000_000, 1_700_000_020, len(user)).astype("datetime64[s]")
    return pd.DataFrame({"user": user, "item": ITEMS.item.to_numpy()[item], "time": times})


@pytest.fixture
def embed(tmp_path):
    """Saves the tables, and gives the summary and the output by id."""

    def call(events, items=None, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        tables = {"events": events, "items": items}
        for name, table in tables.items():
            if isinstance(table, pd.DataFrame):
                table.to_parquet(path := folder / f"{name}.parquet")
                tables[name] = path
        done = ucan_dist.embed(output=folder / "out", **tables, **QUICK | settings)
        rows = pd.read_parquet(done.output)
        assert rows.weight.sum() + sum(dropped.events for dropped in done.left_out.values()) == done.events
        return done, rows.set_index("id")

    return call


def same_kind(rows):
    vectors = np.stack(rows.vector)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (vectors @ vectors.T - 9 * np.eye(len(rows))).argmax(1)
    return (rows.kind.to_numpy()[nearest] == rows.kind.to_numpy()).mean()


def grouped(folder, users, items, times=0.0):
    packed, store, count = np.zeros(len(users), spill.EVENT), spill.Spill(folder / "spill"), max(items) + 1
    packed["user"], packed["item"], packed["time"] = np.array(users, np.uint64) << np.uint64(56), items, times
    store.add(packed)
    return histories.UserHistories(store, KeyIndex(np.arange(count, dtype=np.uint64)), count, folder)


@pytest.mark.parametrize("method", ["histories", "user-item", "item-item"])
def test_items_that_share_users_end_up_together(embed, events, method):
    _, rows = embed(events, ITEMS, method=method, epochs=None, dimension=16)
    _, control = embed(events.assign(user=events.user.to_numpy()[::-1]), ITEMS, method=method, epochs=10)
    assert same_kind(rows) > 0.9 > 0.4 > same_kind(control)
    assert rows.weight.to_dict() == Counter(events.item)


def test_the_printed_command_reads_the_output(tmp_path, events, capsys):
    events.to_csv(tmp_path / "events.csv")
    ITEMS.to_csv(tmp_path / "items.csv")
    arguments = ["embed", f"{tmp_path}/events.csv", "--items", f"{tmp_path}/items.csv", "--output", f"{tmp_path}/a b"]
    assert cli.main([*arguments, "--set", "epochs=1"]) == 0
    command = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("  ucan run"))
    options = cli.parser().parse_args(shlex.split(command)[1:])
    config = Config.read(
        None, options.set, input=options.input, output=options.output, keep="kind", **{"columns.weight": options.weight}
    )
    result = plan_files(config.input, config.columns, config.carried)
    (rows,) = result.reader.read(result.parts[0].pieces)
    assert sorted(rows.table.select(["id", "kind", "domain"]).to_pandas().values.tolist()) == sorted(
        ITEMS.values.tolist()
    )
    assert (result.notes, rows.vectors.shape, result.reader.weights(rows).sum()) == ([], (120, 64), len(events))

    assert cli.main([*arguments, "--set", "epochs=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["command"] == command.strip()


@pytest.mark.parametrize("method", ["histories", "item-item"])
def test_the_result_depends_on_the_seed_and_not_on_files_or_order(embed, events, tmp_path, monkeypatch, method):
    for module in ("spill", "walks", "events"):
        monkeypatch.setattr(f"ucan_dist.apps.embed.{module}.BLOCK_ROWS", 500)
    monkeypatch.setattr("ucan_dist.data.plain_table.BATCH_ROWS", 100)
    (folder := tmp_path / "mixed").mkdir()
    shuffled = events.sample(frac=1, random_state=1)
    shuffled[:1_000].rename(columns=str.upper).to_csv(folder / "a.csv.gz", sep=";")
    shuffled[1_000:2_000].to_json(folder / "b.jsonl", orient="records", lines=True, date_format="iso")
    shuffled[2_000:].astype({"user": float}).to_parquet(folder / "c.parquet")
    original, mixed, reseeded = (
        np.stack(embed(table, method=method, seed=seed)[1].vector)
        for table, seed in ((events, 0), (folder, 0), (events, 1))
    )
    assert np.array_equal(original, mixed)
    assert not np.allclose(original, reseeded, atol=0.01)


def test_a_spill_gives_each_user_whole_in_bounded_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "BLOCK_ROWS", 1_000)
    rng, store, events = np.random.default_rng(0), spill.Spill(tmp_path / "spill"), np.zeros(20_000, spill.EVENT)
    events["user"], events["item"] = rng.choice(rng.integers(2**64, size=900, dtype=np.uint64), 20_000), range(20_000)
    for batch in np.split(events, 50):
        store.add(batch)
        assert store.buffered_rows < 1_000
    blocks = list(store.blocks())
    assert np.array_equal(np.sort(np.concatenate(blocks), order="item"), events)
    assert sum(len(set(block["user"])) for block in blocks) == 900
    assert max(map(len, blocks)) < 1_200


def test_histories_follow_time_and_shuffle_ties(tmp_path):
    corpus = grouped(tmp_path, [1, 2, 1, 1, 1, 2, 3, 3], [0, 4, 1, 2, 3, 5, 6, 6], [9, 2, 5, 5, 1, 1, 1, 2])
    rng = np.random.default_rng(0)
    epochs = {(*items, *ends) for _ in range(20) for items, ends in corpus.epoch(rng)}
    assert epochs == {(3, 1, 2, 0, 5, 4, 3, 5), (3, 2, 1, 0, 5, 4, 3, 5)}


@pytest.mark.parametrize("threads", [1, 2])
def test_the_end_of_a_very_long_history_is_learnt(embed, threads):
    """One user has each four items in a stretch of their own. Cut at gensim's 10,000, a third would be learnt."""
    item = np.arange(30_000) // 1_000 * 4 + np.random.default_rng(0).integers(4, size=30_000)
    events = pd.DataFrame({"user": "u", "item": item, "time": range(30_000)})
    _, rows = embed(events, dimension=16, epochs=3, threads=threads)
    assert same_kind(rows.assign(kind=rows.index.astype(int) // 4)) > 0.7


@pytest.mark.parametrize("item_item", [False, True])
def test_walks_step_as_on_the_graph_itself(tmp_path, item_item):
    rng = np.random.default_rng(0)
    users, items = np.r_[rng.integers(12, size=30), [12] * 8], np.r_[rng.integers(8, size=30), range(8)]
    edges = np.zeros((13, 8))
    edges[users, items] = 1
    weights = edges.T @ (edges if item_item else edges / np.maximum(edges.sum(1, keepdims=True) - 1, 1))
    np.fill_diagonal(weights, 0)
    starts = np.repeat(np.arange(8), 20_000)
    steps = walks.RandomWalks(grouped(tmp_path, users, items), item_item, 5, tmp_path).step(starts, rng)
    result = np.bincount(8 * starts + steps, minlength=64).reshape(8, 8) / 20_000
    assert np.abs(result - weights / weights.sum(1, keepdims=True)).max() < 0.012


def test_every_code_has_a_word_of_its_own():
    for count in (2, 64, 65, 4_097):
        assert len(set(training.fixed_width_words(count).tobytes().decode().split())) == count


def test_what_is_left_out_is_counted_by_reason(embed, events, tmp_path):
    extra = [",m 1,", "7,,", "7,m 1,,9", "7,rare,", *["7,unlisted,"] * 5, *["7,nowhere,"] * 5, *["x,lonely,"] * 5]
    (tmp_path / "events.csv").write_text(events.to_csv(index=False) + "\n".join(extra))
    listed = pd.DataFrame({"item": ["rare", "nowhere", "lonely"], "domain": ["01", None, "01"]})
    done, rows = embed(tmp_path / "events.csv", pd.concat([ITEMS, listed]))
    assert {reason: (dropped.events, *dropped.examples) for reason, dropped in done.left_out.items()} == {
        "no user": (1,),
        "no item": (1,),
        "wrong number of fields": (1,),
        "not in the item table": (5, "unlisted"),
        "no domain": (5, "nowhere"),
        "under min_count (5)": (1, "rare"),
        "never beside another item": (5, "lonely"),
    }
    assert set(rows.index) == set(ITEMS.item)
    assert all(reason in str(done) for reason in done.left_out)


def test_events_may_carry_the_domain_and_use_other_usual_names(embed, events):
    visits = events.merge(ITEMS).drop(columns="kind").rename(columns={"item": "ID", "time": "timestamp"})
    visits.loc[0, "domain"] = None
    done, rows = embed(visits, ITEMS.drop(columns="domain")[1:].assign(weight=2.5, tags=[["a"]] * 119))
    assert rows.domain.to_dict() == dict(zip(ITEMS.item, ITEMS.domain, strict=True))
    assert (done.labels, done.left_out, list(rows.index[rows.kind.isna()])) == (
        ["kind", "item_weight", "tags"],
        {},
        ["m 0"],
    )
    assert np.array_equal(np.stack(rows.vector), np.stack(embed(events, ITEMS)[1].vector))
    assert "lacks them: 1, such as m 0" in str(done)


def test_one_id_in_two_domains_is_two_items(embed, events):
    items = ITEMS.assign(id=np.tile(range(60), 2), name=ITEMS.item).drop(columns="item")
    visits = events.merge(items, left_on="item", right_on="name")[["user", "id", "domain"]]
    _, rows = embed(visits, items)
    assert dict(zip(rows.name, rows.weight, strict=True)) == Counter(events.item)
    with pytest.raises(InputError, match="in several domains"):
        embed(visits.drop(columns="domain"), items)


def test_a_data_frame_in_place_of_a_path_is_refused(events, tmp_path):
    with pytest.raises(InputError, match="given a DataFrame"):
        ucan_dist.embed(events, tmp_path / "vectors.parquet")


def test_tables_that_disagree_on_a_domain_need_a_choice(embed, events):
    visits = events.assign(domain="home")
    with pytest.raises(InputError, match=r"domain home in the events, and .* Set domain_from"):
        embed(visits, ITEMS)
    assert set(embed(visits, ITEMS, domain_from="items")[1].domain) == set(ITEMS.domain)
    assert set(embed(visits, ITEMS, domain_from="events")[1].domain) == {"home"}


def test_ids_that_pandas_wrote_as_floats_still_join(embed, events, tmp_path):
    numbered = events.assign(item=events.item.str[2:].astype(int).where(events.index > 0))
    numbered.to_csv(tmp_path / "events.csv")
    ITEMS.assign(item=range(120), zip=[None, *[60601] * 119]).to_json(
        tmp_path / "items.jsonl", orient="records", lines=True
    )
    _, rows = embed(tmp_path / "events.csv", tmp_path / "items.jsonl")
    assert (len(rows), rows.kind["7"], rows.zip["7"]) == (120, "k1", "60601")


def test_without_a_domain_the_vectors_are_written_and_the_gap_is_named(embed, events):
    done, rows = embed(events[["user", "item"]])
    assert (list(rows.columns), done.command) == (["vector", "weight"], None)
    assert "needs two domains" in str(done)


def test_the_order_of_rows_or_a_pattern_can_give_the_time(embed, events, tmp_path):
    timed = events.assign(time=pd.to_datetime(events.index, unit="h"))
    expected = np.stack(embed(timed)[1].vector)
    assert np.array_equal(np.stack(embed(events, row_order=True)[1].vector), expected)
    timed[::-1].to_csv(path := tmp_path / "events.csv", date_format="%d/%m/%Y %H:%M")
    settings = [f"--set={key}={value}" for key, value in {**QUICK, "time_format": '"%d/%m/%Y %H:%M"'}.items()]
    assert cli.main(["embed", str(path), "--output", f"{tmp_path}/out", *settings]) == 0
    assert np.array_equal(np.stack(pd.read_parquet(tmp_path / "out").vector), expected)


def test_a_name_that_stands_for_many_users_is_pointed_out(embed, events):
    done, _ = embed(events.assign(user=events.user.astype(str).where(events.index >= 1_500, "guest")))
    assert "One user has 1,500 events" in str(done)
    assert "One user" not in str(embed(events)[0])


@pytest.mark.parametrize(
    ("date_format", "clock_format", "settings"),
    [
        ("%Y-%m-%d", "%H:%M:%S", {}),
        ("%Y-%m-%d", "%H:%M:%S", {"time_format": "%H:%M:%S"}),
        ("%Y%m%d", "%I:%M %p", {}),
        ("%d/%m/%Y", "%H:%M", {"time_format": "%d/%m/%Y %H:%M"}),
        (None, None, {}),
    ],
)
def test_a_date_and_a_time_of_day_are_used_together(embed, events, tmp_path, date_format, clock_format, settings):
    timed = events[:1500].assign(time=pd.to_datetime(events.index[:1500] * 97, unit="m"))
    apart = timed.assign(date=timed.time.dt.date, time=timed.time.dt.time)
    if date_format:
        apart = timed.assign(date=timed.time.dt.strftime(date_format), time=timed.time.dt.strftime(clock_format))
        apart.to_csv(apart := tmp_path / "events.csv")
    done, rows = embed(apart, **settings)
    assert np.array_equal(np.stack(rows.vector), np.stack(embed(timed)[1].vector))
    assert 'Columns "date" and "time" give the time together.' in done.notes


@pytest.mark.parametrize(
    ("columns", "message", "advised"),
    [
        ({"bought": "2026-01-31", "time": "14:05"}, "Set columns.date to one", [{"date": "bought"}, {"date": None}]),
        (
            {"date": "2026-01-31", "clock": "14:05"},
            'Set columns.time to "clock"',
            [{"time": "clock"}, {"time": "date"}],
        ),
        *(
            ({"date": "2026-01-31", "time": time}, "may be times of day", [{"time": "date"}, {"date": None}])
            for time in (1405, 50_700_000, "1899-12-30 14:05:00")
        ),
        ({"day": 3, "time": "14:05"}, "Set columns.date to one", [{"date": "day"}, {"date": None}]),
    ],
)
def test_half_of_a_time_is_never_ignored_unasked(embed, events, columns, message, advised):
    table = events[:1000].drop(columns="time").assign(**columns)
    with pytest.raises(InputError, match=message):
        embed(table)
    assert [embed(table, columns=names)[0].events for names in advised] == [1000, 1000]


def test_a_date_that_carries_a_time_gives_only_its_day():
    seconds = as_seconds(pa.array(["14:05"]), None, dates=pa.array(["2026-01-31 23:00:00"]))
    assert seconds.tolist() == [datetime(2026, 1, 31, 14, 5, tzinfo=UTC).timestamp()]


def test_events_with_no_header_and_a_bare_na(embed, events, tmp_path):
    events.assign(user=events.user.mask(events.index < 50)).to_csv(
        path := tmp_path / "a.tsv", sep="\t", na_rep="NA", header=False, index=False
    )
    with pytest.raises(InputError, match=r"Add a header.*header=\[user, item, time\]"):
        embed(path)
    header = ["user", "item", "time"]
    assert "it may be a name: 50." in " ".join(embed(path, header=header)[0].notes)
    assert embed(path, header=header, missing_values="NA")[0].left_out["no user"].events == 50


def test_times_of_every_kind_agree():
    moment = datetime(2026, 1, 31, 14, 5, tzinfo=UTC)
    texts = ["2026-01-31 14:05:00", "2026-01-31T15:05:00.000+01:00", "2026/01/31 14:05", "2026-01-31 14:05:00 UTC"]
    for values in (*([text] for text in texts), texts, [moment], [int(moment.timestamp())], [f"{moment.timestamp()}"]):
        assert set(as_seconds(pa.array([None, *values]), None)) == {np.inf, moment.timestamp()}
    assert as_seconds(pa.array(["9", "10", "NA", ""]), None).tolist() == [9, 10, np.inf, np.inf]
    assert as_seconds(pa.array([moment.date()]), None) == as_seconds(pa.array(["2026-01-31"]), None)
    assert as_seconds(pa.array(["31/01/2026 14:05"]), "%d/%m/%Y %H:%M") == moment.timestamp()
    zoned = pa.array(["2026-01-31 06:05:00.250 -0800"])
    for pattern in (None, "%Y-%m-%d %H:%M:%S.%f %z"):
        assert as_seconds(zoned, pattern)[0] - moment.timestamp() == pytest.approx(0.25, abs=1e-5)
    with pytest.raises(InputError, match=r"01/02/2026.*time_format"):
        as_seconds(pa.array(["01/02/2026"]), None)


@pytest.mark.parametrize(
    ("change", "items", "settings", "message"),
    [
        (lambda table: table.rename(columns={"user": "card"}), None, {}, "Found: card, item, time. Set columns.user"),
        (lambda table: table, None, {"columns": {"time": "when"}}, '"when" is not in'),
        (lambda table: table, ITEMS, {"columns": {"domain": "city"}}, '"city" is not in .*items'),
        (lambda table: table[:0], None, {}, "no events"),
        (lambda table: table.assign(user=None), None, {}, "no user: 4,000"),
        (lambda table: table.assign(user=table.index), None, {}, "Check that columns.user"),
        (lambda table: table.assign(item=table.index), None, {}, "under min_count"),
        (lambda table: table, ITEMS.assign(item=range(120)), {}, "No item of the events"),
        (lambda table: table, pd.concat([ITEMS, ITEMS[:1].assign(kind="x")]), {}, "twice, with kind 'k0' and 'x'"),
        (lambda table: table, None, {"epoch": 3}, "Did you mean epochs"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(embed, events, tmp_path, change, items, settings, message):
    with pytest.raises(InputError, match=message):
        embed(change(events), items, **settings)
    assert not list(tmp_path.glob("*/out"))


def test_only_its_own_output_is_replaced_and_only_when_asked(events, tmp_path):
    events.to_parquet(source := tmp_path / "events.parquet")
    ITEMS.to_parquet(foreign := tmp_path / "foreign.parquet")
    first = ucan_dist.embed(source, output := tmp_path / "out.parquet", **QUICK)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    assert ucan_dist.embed(source, output, **QUICK) == first
    with pytest.raises(InputError, match="--overwrite"):
        ucan_dist.embed(source, output, seed=1, **QUICK)
    refusals = {foreign: "did not write it", tmp_path: "already holds", source: "within", tmp_path / "a.csv": "Parquet"}
    for target, message in refusals.items():
        with pytest.raises(InputError, match=message):
            ucan_dist.embed(source, target, overwrite=True, **QUICK)
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()} == before
    ucan_dist.embed(source, output, overwrite=True, seed=1, **QUICK)
    assert output.read_bytes() != before[output][0]


def test_the_output_may_not_match_a_pattern_of_events(events, tmp_path):
    events.to_parquet(tmp_path / "events.parquet")
    with pytest.raises(InputError, match="within the input"):
        ucan_dist.embed(tmp_path / "*.parquet", tmp_path / "vectors.parquet")


def test_a_column_that_only_a_smaller_file_has_is_not_dropped(events, tmp_path):
    (tmp_path / "events").mkdir()
    events[["user", "item"]].to_csv(tmp_path / "events/large.csv", index=False)
    events[["user", "item"]][:5].assign(domain="a").to_csv(tmp_path / "events/small.csv", index=False)
    with pytest.raises(InputError, match=r'"domain" is not in .* Other files have it'):
        ucan_dist.embed(tmp_path / "events", tmp_path / "vectors.parquet")


def test_an_interruption_leaves_no_files(events, tmp_path):
    def interrupt(line):
        if line.startswith("Epoch"):
            raise KeyboardInterrupt

    events.to_parquet(source := tmp_path / "events.parquet")
    with pytest.raises(KeyboardInterrupt):
        ucan_dist.embed(source, tmp_path / "out.parquet", scratch=tmp_path, progress=interrupt, **QUICK)
    assert list(tmp_path.iterdir()) == [source]


def test_an_object_store_serves_both_ends(events):
    store = fsspec.filesystem("memory")
    for name, batch in events.merge(ITEMS).groupby("domain"):
        store.pipe(f"/embed/events/domain={name}/part-0.csv", batch[["user", "item"]].to_csv().encode())
    ucan_dist.embed("memory://embed/events", "memory://embed/vectors", **QUICK)
    rows = pq.read_table("/embed/vectors", filesystem=store)
    assert Counter(rows["domain"].to_pylist()) == Counter(ITEMS.domain)


def test_without_gensim_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gensim", None)
    assert cli.main(["embed", "events.csv", "--output", "out"]) == 2
    assert "its embed extra" in capsys.readouterr().err
