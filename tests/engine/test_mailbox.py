from hypothesis import given
from hypothesis import strategies as st

from raytrack.engine.mailbox import Brief, Inbox, Outbox, Receipt, Refusal
from raytrack.session.saved_steps import SavedSteps


class Post(dict):
    put, failing = dict.__setitem__, False

    def get(self, address):
        if self.failing:
            raise OSError("down")
        return super().get(address)

    def delete(self, address):
        self.pop(address, None)


def ends(post, stamp="a"):
    return Inbox(post, "trial", Brief(stamp)), Outbox(post, "trial", Brief(stamp))


@given(st.lists(st.sampled_from(["add", "send", "lose", "delay", "deliver", "fetch"]), max_size=40))
def test_letters_arrive_once_and_in_order_whatever_the_post_does(moves):
    post, sent, taken, delayed = Post(), [], [], []
    inbox, outbox = ends(post)
    for move in [*moves, "send", "fetch", "send"]:
        if move == "add":
            sent.append(Refusal(str(len(sent))))
            outbox.add(sent[-1])
        elif move == "send":
            outbox.send()
        elif move == "fetch":
            inbox.fetch()
            taken += inbox.letters(())
        elif move == "deliver":
            post["trial/a"] = delayed.pop() if delayed else post.get("trial/a")
        else:
            delayed += [post.pop("trial/a", None)] * (move == "delay")
    assert taken == sent and not outbox.mail.letters


def test_a_receipt_waits_for_the_note_of_its_save():
    inbox, outbox = ends(Post())
    outbox.add(Receipt("checkpoint_000000"))
    inbox.fetch()
    assert not list(inbox.letters(())) and list(inbox.letters(["checkpoint_000000"]))


def test_a_writer_that_outlives_its_attempt_reaches_nothing():
    post = Post()
    first, old = ends(post)
    first.close()
    inbox, _ = ends(post, "b")
    old.add(Refusal("late"))
    inbox.receive(old.mail)
    inbox.fetch()
    assert old.closed and not list(inbox.letters(())) and list(post) == ["trial"]


def test_a_notice_arrives_after_a_read_has_failed():
    post = Post()
    inbox, outbox = ends(post)
    inbox.tell(notice=True)
    for post.failing in (True, False):
        outbox.refresh()
        assert (outbox.closed, outbox.brief.notice) == (False, not post.failing)


def test_a_count_that_begins_again_makes_new_rows_and_a_late_score_joins_its_checkpoint():
    def joined(*reports):
        steps = SavedSteps(None)
        return [steps.joins(step, [name], save, False) for step, name, save in reports]

    for saved in (1, 2):
        again = [(step, "loss", "c" if (turn, step) == (0, saved) else None) for turn in (0, 1) for step in (1, 2, 3)]
        assert joined(*again) == [None] * 6
    late = (1, "loss", None), (2, "loss", "c"), (3, "loss", None), (1, "val", None), (2, "val", None), (2, "x", None)
    assert joined(*late)[-2:] == ["c", "c"]


def test_a_count_that_begins_again_after_a_resume_leaves_the_resumed_checkpoint_alone():
    steps = SavedSteps(Brief("a", resumed=(2, "c")))
    assert [steps.joins(step, ["loss"], None, False) for step in (3, 1, 2, 3)] == [None] * 4
