dataset: ours.csv
schema: schema.json
rounds: 2
threads: 1
