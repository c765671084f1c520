from roofline.cli.progress import logged_status


def test_a_log_gets_one_line_for_each_stage(capsys):
    stages = [
        ["Calibrating: 1 of 48", "Calibrating: 2 of 48"],
        ["Ranking layer 1/55: sample 1", "Ranking layer 2/55: sample 7"],
        ["Engine 2, plan: building", "Engine 2, plan: building, about 9 s left: layer 3 of 9"],
        ["Engine 2, plan: timing"],
        ["Engine 3, plan: timing"],
    ]
    with logged_status() as log:
        for stage in stages:
            for message in stage:
                log(message)
    assert [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()] == [stage[0] for stage in stages]
