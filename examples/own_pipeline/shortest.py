from aux_opt import Rule


class Shortest(Rule):
    """Averages all but the f longest rows."""

    def combine(self, rows, f, previous):
        kept = rows.norm(dim=1).argsort()[: len(rows) - f]
        return rows[kept].mean(0)
