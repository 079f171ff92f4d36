from beam_io.local.outbox import Outbox


def test_events_wait_and_go_in_order_before_any_other_message():
    sent = []
    outbox = Outbox(sent.append)
    outbox.add("expect", ("Writing", 2))
    outbox.add("advance", ("Writing", 1))
    assert not sent
    outbox.send("A step has failed.")
    outbox.send()
    assert sent == [[("expect", ("Writing", 2)), ("advance", ("Writing", 1)), "A step has failed."]]
