from ringrl.learner.supervisor_client import SupervisorClient
from ringrl.protocol.link import Link
from ringrl.protocol.messages import Notice, Pause, SaveNow, Stop


def test_a_notices_severity_does_not_depend_on_its_words():
    client = SupervisorClient(None, (reports := []).append)
    client.say("Cannot be a warning.")
    client.warn("All is well.")
    assert reports == [Notice("Cannot be a warning.", False), Notice("All is well.", True)]


def test_messages_end_at_a_stop_and_a_closed_link_is_one():
    near, far = Link.pair()
    client = SupervisorClient(near, print)
    for message in (Pause(True), Stop(), SaveNow()):
        far.send(message)
    assert list(client.receive()) == [Pause(True), Stop()]
    far.close()
    assert list(client.receive()) == [SaveNow(), Stop()]
    near.close()
