"""A small shop's log, and runs of every task that were trained on it."""

import random

from tests.experiment.runs import printed_rows, train
from tests.support.datafiles import write

HEADER = "user", "item", "time", "stars", "liked", "tags", "price"
ITEMS = [f"{item:03}" for item in range(24)]
QUICK = "model.embedding_dim=8", "train={max_steps: 6, eval_every: 6, device: cpu}"
RANKING = "data={user: user, item: item, label: stars, positive_from: 2}"
TASKS = {
    "binary": ["data={label: liked, sparse: [item, shelf], dynamic: [user]}"],
    "regression": ["data={label: [stars, liked], sparse: [user, item, shelf], max_vocabulary: 25}"],
    "retrieval": [RANKING, "data={sparse: [shelf], dynamic: [user]}"],
    "next_item": [RANKING, "data={sparse: [shelf], time: time, history: 4}", "model.layers=1"],
}


def purchases(seed=0, users=range(30), items=range(24), start=0):
    """Each user buys six items, some of them twice. An item has its own tags and price."""
    pick, rows = random.Random(seed), []
    for time in range(start, start + 6):
        for user in users:
            item, stars = pick.choice(items[user % 2 :: 2]), pick.randint(1, 5)
            tags = "|".join(["new", "sale", "café"][: item % 4])
            rows.append(
                (f"u{user}", f"{item:03}", time, stars, int(stars > 3), tags, item / 4 if item % 5 else "")
            )
    return rows


ROWS = purchases()


def train_shop(folder, task, *settings, rows=ROWS):
    """Trains into `folder`, on files beside it."""
    log = write(folder.with_suffix(".csv"), [HEADER, *rows])
    shelves = write(
        folder.with_suffix(".shelves"), [("item", "shelf"), *((item, int(item) % 3) for item in ITEMS)]
    )
    features = "data={dense: [price], multi_hot: {tags: '|'}}", f"data.join.item={shelves}"
    train(
        None,
        f"task={task}",
        *TASKS[task],
        *features,
        *QUICK,
        f"data.path={log}",
        f"output={folder}",
        *settings,
    )
    return folder


def printed(*arguments):
    """A command's CSV as columns, with scores and ranks as numbers."""
    rows = printed_rows(*arguments)
    return {
        key: [row[key] if key in ("user", "item") else float(row[key]) for row in rows] for key in rows[0]
    }


def items_by_user(columns):
    found = {}
    for user, item in zip(columns["user"], columns["item"], strict=True):
        found.setdefault(user, []).append(item)
    return found
