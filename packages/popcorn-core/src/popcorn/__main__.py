from popcorn._cli import main

raise SystemExit(main())
