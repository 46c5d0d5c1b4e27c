from benchmarks.generation.race import main

if __name__ == "__main__":
    main()
