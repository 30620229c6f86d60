from twostroke.bench.gpu.run import main

if __name__ == "__main__":
    main()
