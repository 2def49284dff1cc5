from atb_py.models.generation.lookup import Trail

SOURCE = list(range(100, 140))


def test_a_longer_match_earns_a_longer_draft():
    drafts = [Trail().draft(SOURCE + SOURCE[:length], 15) for length in (2, 3, 5, 12)]
    assert drafts == [[], SOURCE[3:6], SOURCE[5:10], SOURCE[12:27]]


def test_a_loop_is_drafted_past_the_end():
    assert Trail().draft([1, 2] * 8, 5) == [1, 2, 1, 2, 1]


def test_one_token_takes_a_copy_up_again_but_only_after_a_small_edit():
    for edit, wanted in (([7], SOURCE[16:20]), ([7, 8, 9, 10], [])):
        trail = Trail()
        assert trail.draft(SOURCE + SOURCE[:12], 4) == SOURCE[12:16]
        trail.note(2)
        assert trail.draft(SOURCE + SOURCE[:14] + edit + [SOURCE[15]], 4) == wanted
