"""Prints a table of made-up patients, for the guide to training across sites.

    python examples/patients.py alpha > ours.csv

Each name gives other rows. The risk follows from the other columns, with some noise.
"""

import csv
import random
import sys

ROWS = 600
WARDS = {"cardiology": 12, "surgery": 0, "outpatient": -12}

draw, table = random.Random(" ".join(sys.argv[1:])), csv.writer(sys.stdout)
table.writerow(["age", "pressure", "smoker", "ward", "risk"])
for _ in range(ROWS):
    age, pressure = draw.randint(18, 90), round(draw.gauss(125, 18))
    smoker, ward = draw.random() < 0.25, draw.choice(list(WARDS))
    score = age + (pressure - 125) / 2 + 15 * smoker + WARDS[ward] + draw.gauss(0, 4)
    risk = "high" if score > 72 else "mild" if score > 44 else "low"
    shown = pressure if draw.random() > 0.05 else ""
    table.writerow([age, shown, "yes" if smoker else "no", ward, risk])
