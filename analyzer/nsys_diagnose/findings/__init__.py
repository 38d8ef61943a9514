"""From numbers to a diagnosis: rules, ranking, verdict and warnings. The wording of advice lives here."""
