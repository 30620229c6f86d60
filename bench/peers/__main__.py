from twostroke.bench.harness import run_script
from twostroke.bench.peers.run import main

if __name__ == "__main__":
    run_script("bench-peers", main)
