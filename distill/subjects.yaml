# Words that fill the $slots of tasks.yaml. Model-written.
version: 1
slots:
  science: [photosynthesis, black holes, plate tectonics, the water cycle, natural selection, DNA replication, vaccines,
    the immune system, gravity, quantum entanglement, the greenhouse effect, nuclear fusion, electromagnetism, entropy,
    ocean tides, volcanoes, earthquakes, the Big Bang, antibiotic resistance, the periodic table, chemical bonds,
    cell division, human memory, sleep, digestion, blood circulation, rainbows, lightning, hurricanes, the seasons,
    solar eclipses, radioactive decay, special relativity, sound waves, gene editing, coral reefs, bird migration,
    fermentation, the carbon cycle, superconductivity, dark matter, exoplanets, glaciers, viruses, enzymes, hormones,
    acids and bases, friction, buoyancy, the solar system, food chains, biodiversity, fossils, the northern lights,
    stem cells, the nervous system, "Newton's laws of motion", the phases of the moon, soil erosion, pollination,
    climate change, atoms, the speed of light, the life cycle of a star, deserts, rainforests, allergies, colour vision]
  technology: [machine learning, neural networks, the internet, cloud computing, blockchains, public-key encryption,
    GPS, electric cars, solar panels, wind turbines, batteries, 3D printing, virtual reality, self-driving cars,
    search engines, Wi-Fi, quantum computers, operating systems, compilers, databases, microprocessors, jet engines,
    refrigerators, touch screens, fibre optics, satellites, robots, social media, large language models, cybersecurity,
    recommendation systems, smartphones, open-source software, artificial intelligence, renewable energy, drones,
    suspension bridges, steam engines, digital cameras, heat pumps, video streaming, email, airplanes, microwave ovens]
  history: [the Roman Empire, the French Revolution, the Industrial Revolution, World War I, World War II, the Cold War,
    ancient Egypt, the Renaissance, the Silk Road, the printing press, the Mongol Empire, the American Civil War,
    the Great Depression, the space race, the Black Death, the Ottoman Empire, the Vikings, ancient Greece, the Aztecs,
    the Ming dynasty, the civil rights movement, the fall of the Berlin Wall, the Enlightenment, the Crusades,
    Indian independence, the Meiji Restoration, the Mali Empire, "women's suffrage", the Moon landing, the Magna Carta,
    the Bronze Age, the Russian Revolution, the invention of writing, the age of exploration, the American Revolution]
  society: [inflation, supply and demand, democracy, free trade, compound interest, the stock market, income tax,
    human rights, globalization, urban planning, public transport, remote work, universal basic income, copyright,
    the minimum wage, immigration, free will, utilitarianism, stoicism, existentialism, cognitive biases, game theory,
    online privacy, advertising, central banks, insurance, mortgages, the separation of powers, public education,
    recycling, fast fashion, tourism, journalism, emotional intelligence, leadership, entrepreneurship, friendship,
    jazz, impressionism, Greek mythology, Buddhism, hip hop, classical music, modern architecture, the Olympic Games,
    chess, football, basketball, film editing, science fiction, meditation, nutrition, mental health, volunteering,
    the scientific method, supply chains, project management, learning languages, poverty, healthcare, agriculture]
  subject: [$science, $science, $technology, $history, $society, $society]
  person: [Albert Einstein, Marie Curie, Leonardo da Vinci, Nelson Mandela, William Shakespeare, Cleopatra, Isaac Newton,
    Ada Lovelace, Alan Turing, Napoleon, Abraham Lincoln, Charles Darwin, Jane Austen, Mozart, Frida Kahlo, Socrates,
    Mahatma Gandhi, Galileo, Nikola Tesla, Confucius, Vincent van Gogh, Julius Caesar, Beethoven, Rosa Parks, Aristotle]
  book: [Hamlet, Pride and Prejudice, "1984", The Great Gatsby, Moby-Dick, The Odyssey, Frankenstein, Romeo and Juliet,
    The Hobbit, Don Quixote, Macbeth, Jane Eyre, Animal Farm, Star Wars, Cinderella, To Kill a Mockingbird]
  place: [Paris, Tokyo, Rome, New York, London, Lisbon, Iceland, Kenya, Peru, Australia, Canada, India, Brazil, Egypt,
    Thailand, Mexico City, Berlin, Istanbul, Scotland, Vietnam, Morocco, New Zealand, Barcelona, Seoul, Norway, Greece,
    China, San Francisco, the Alps, the Amazon, Hawaii, Chicago, Amsterdam, South Africa, Argentina, Japan, Italy]
  animal: [cat, dog, fox, whale, dolphin, penguin, bee, wolf, horse, rabbit, tiger, crow, turtle, bear, shark, squirrel,
    giraffe, butterfly, spider, frog, mouse, camel, parrot, panda]
  food: [pancakes, tomato soup, fried rice, chocolate chip cookies, banana bread, a vegetable curry, lasagna, pizza dough,
    scrambled eggs, guacamole, roast chicken, a Greek salad, sourdough bread, apple pie, chili, risotto, hummus, tacos,
    a fruit smoothie, grilled salmon, mashed potatoes, a cup of coffee, spaghetti carbonara, lentil stew, an omelette]
  ingredient: [eggs, rice, chicken, spinach, potatoes, tofu, mushrooms, cheese, beans, carrots, pasta, oats, tomatoes]
  goal: [sleep better, save money, learn Spanish, run a marathon, stop procrastinating, prepare for a job interview,
    start a small business, learn the guitar, lose weight, make new friends, reduce stress, write a novel, buy a house,
    grow vegetables, train a puppy, change a flat tire, fix a leaking tap, speak in public, study for exams, read more,
    negotiate a raise, pay off debt, take better photos, declutter my home, eat healthily, build muscle, learn to draw,
    plan a wedding, move to a new city, choose a laptop, learn to code, manage my time, write a good resume, meditate,
    start a podcast, invest for retirement, keep houseplants alive, paint a room, run a meeting, travel on a budget,
    cut my energy bill, change careers, teach a child to read, get better at chess, keep my accounts secure,
    remove a stain from a shirt, start a blog, give useful feedback, prepare for a hike, learn to swim, cook at home]
  trouble: [my laptop is very slow, I keep waking up at night, my coworker takes credit for my work, "my car won't start",
    I feel overwhelmed at work, my Wi-Fi keeps dropping, I had an argument with my best friend, my bread never rises,
    my tomato plants have yellow leaves, I failed an important exam, my dog barks all day, I have a headache,
    "I can't decide between two job offers", my phone battery drains quickly, my team keeps missing deadlines,
    my neighbour is noisy, I feel lonely, my back hurts after sitting, my toddler refuses vegetables, I lost my passport]
  pair: [cats and dogs, a virus and a bacterium, weather and climate, stocks and bonds, renting and buying, tea and coffee,
    mitosis and meiosis, capitalism and socialism, mass and weight, fiction and non-fiction, trains and planes,
    city life and country life, a comet and an asteroid, empathy and sympathy, online and classroom learning,
    RAM and storage, solar and nuclear power, a simile and a metaphor, running and cycling, debit and credit cards,
    correlation and causation, DNA and RNA, frogs and toads, speed and velocity, $technology and $technology]
  job: [teacher, nurse, software engineer, chef, lawyer, data scientist, journalist, financial adviser, travel agent,
    doctor, designer, historian, fitness coach, product manager, librarian, farmer, mechanic, marketing manager]
  audience: [a five-year-old, a high school student, a beginner, my grandmother, a college class, a busy manager, a $job]
  character: [robot, dragon, detective, pirate, young wizard, lighthouse keeper, time traveller, lonely astronaut, ghost,
    princess, street musician, retired spy, little girl, clockmaker, knight, scientist, talking $animal, lost $animal, $job]
  plot: [finds a mysterious letter, learns to paint, is afraid of the dark, discovers a hidden door, loses their memory,
    makes an unlikely friend, must save a village, wakes up on Mars, inherits an old house, tells one lie too many,
    gets caught in a storm, wants to go home, enters a contest, hears a voice on the radio, visits $place]
  theme: [the ocean, autumn, love, the night sky, rain, childhood, winter, hope, a city at dawn, mountains, time, spring,
    coffee, loss, a garden, the moon, courage, home, a river, summer, dreams, silence, a $animal, $subject]
  product: [a water bottle, noise-cancelling headphones, a fitness app, a coffee shop, a standing desk, a bakery, a backpack,
    an electric bike, a smart watch, a language course, a board game, running shoes, a bookshop, a meal delivery service]
  recipient: [my manager, a client, my landlord, a professor, my team, a customer, an old friend, a recruiter, a supplier]
  purpose: [ask for a day off, apologize for a delay, follow up after an interview, request a refund, say thank you,
    reschedule a meeting, announce a new project, decline an invitation, ask for feedback, report a broken heater,
    ask for a deadline extension, introduce myself, resign politely, ask for a recommendation, share a progress update]
  name: [Anna, Tom, Maria, Wei, Priya, John, Fatima, Lucas, Sarah, Kenji, Olu, Emma, David, Sofia, Ben, Alice, Omar]
  things: [apples, books, marbles, pencils, cookies, tickets, stamps, oranges, chairs, coins, bottles, stickers, eggs]
  tongue: [French, Spanish, German, Italian, Portuguese]
  sentence: ["The meeting has been moved to Thursday afternoon.", "me and him goes to the store yesterday",
    "I loved the food, but the service was painfully slow.", "Their going to announce the results tomorow.",
    "Where is the nearest train station?", "This is the worst purchase I have ever made.", "hey can u send me that file asap",
    "The report was written by the committee in a hurry.", "$name has lived in $place for $small years.",
    "We regret that your order will arrive late.", "What a wonderful day for a walk!", "She dont like $things very much."]
  maths: [the Pythagorean theorem, prime numbers, derivatives, integrals, "Bayes' theorem", standard deviation, logarithms,
    matrix multiplication, fractions, the quadratic formula, eigenvalues, probability, linear regression, limits,
    complex numbers, proof by induction, the central limit theorem, percentages, vectors, the mean and the median]
  language: [Python, Python, Python, Python, Python, Python, Python, JavaScript, JavaScript, Java, C++, C, Go, Rust, TypeScript, "C#"]
  routine: [reverses a string, checks whether a number is prime, computes the nth Fibonacci number, merges two sorted lists,
    finds the largest element of an array, counts the words in a text, checks whether a string is a palindrome,
    removes duplicates from a list, computes a factorial, performs a binary search, flattens a nested list,
    finds the greatest common divisor of two numbers, converts Celsius to Fahrenheit, validates an email address,
    transposes a matrix, checks whether brackets are balanced, counts the vowels in a string, sums the digits of an integer,
    finds two numbers that add up to a target, reads a CSV file and averages a column, sorts records by a key,
    tests whether two words are anagrams, generates a random password, rotates an array by k places, parses a date,
    returns the most frequent item, lists all permutations of a string, finds the longest common prefix,
    converts a decimal number to binary, splits a list into chunks, downloads a web page, writes a dictionary to a JSON file,
    lists the files in a directory, retries a failing call, computes a moving average, finds the median of a list,
    detects a cycle in a linked list, finds the depth of a binary tree, finds the shortest path in a graph,
    capitalizes each word, filters the even numbers from a list, checks for a leap year, converts Roman numerals,
    finds the intersection of two arrays, compresses a string by run-length encoding, multiplies two matrices,
    finds the maximum subarray sum, groups strings by length, computes the edit distance, merges overlapping intervals,
    finds the missing number in a range, extracts URLs from text, formats seconds as hours and minutes, shuffles a deck]
  structure: [a stack, a queue, a linked list, a binary search tree, a hash table, an LRU cache, a trie, a min-heap, quicksort,
    merge sort, bubble sort, insertion sort, breadth-first search, depth-first search, "Dijkstra's algorithm", FizzBuzz,
    a bank account class, a to-do list, a simple calculator, a rate limiter, tic-tac-toe, a number guessing game,
    a small HTTP server, a REST endpoint, a shopping cart, a thread pool, a logger, a command-line tool, a web scraper,
    an event emitter, a timer, an inventory system, the sieve of Eratosthenes, the knapsack problem, a chat client]
  concept: [recursion, closures, inheritance, big-O notation, garbage collection, pointers, async and await, unit testing,
    decorators, generators, list comprehensions, dependency injection, dynamic programming, regular expressions,
    exception handling, REST APIs, database indexes, SQL joins, version control, containers, multithreading, caching,
    type hints, design patterns, microservices, gradient descent, overfitting, hashing, interfaces, lambda functions,
    DNS, HTTP status codes, virtual environments, continuous integration, database transactions, CSS flexbox, React hooks]
  rivals: [a list and a tuple, TCP and UDP, a process and a thread, SQL and NoSQL, git merge and git rebase, GET and POST,
    a stack and a queue, "let, const and var", a compiler and an interpreter, a class and an object, HTTP and HTTPS,
    supervised and unsupervised learning, $language and $language, arrays and linked lists, Docker and virtual machines]
  chore: [undo my last git commit, find large files on Linux, read a file line by line in $language, center a div in CSS,
    merge two pandas DataFrames, plot a line chart with matplotlib, write a Dockerfile for a Flask app, set up SSH keys,
    sort a dictionary by value, make an HTTP request in $language, schedule a cron job, parse JSON in $language,
    rename many files in bash, build a login form in HTML, train a classifier with scikit-learn, reshape a NumPy array,
    fetch data in a React component, resolve a merge conflict, connect to PostgreSQL from $language, test with pytest,
    define a small network in PyTorch, handle missing values in a dataset, back up a folder with a shell script]
  query: [finds the top $small customers by total spend, counts orders per month, lists employees who earn more than average,
    finds duplicate email addresses, joins students with their courses, creates a table for $things, deletes old sessions,
    returns the second highest salary, lists products that were never ordered, averages the rating of each film]
  error: ["IndexError: list index out of range", "TypeError: undefined is not a function", "a NullPointerException",
    "a segmentation fault", "KeyError: 'id'", "ModuleNotFoundError", "a CORS error", "permission denied", "a stack overflow"]
  variable: [items, values, data, numbers, rows, scores, prices, nums, records, arr]
  snippet:
    - "```python\ndef average($=variable):\n    total = 0\n    for x in $=variable:\n        total += x\n    return total / len($=variable)\n```"
    - "```python\ndef largest($=variable):\n    best = 0\n    for i in range(len($=variable) + 1):\n        if $=variable[i] > best:\n            best = $=variable[i]\n    return best\n```"
    - "```python\n$=variable = [$numbers]\nprint([x * x for x in $=variable if x % 2 == 0])\n```"
    - "```javascript\nfunction total($=variable) {\n  let sum;\n  for (let i = 0; i <= $=variable.length; i++) sum += $=variable[i];\n  return sum;\n}\n```"
    - "```python\nclass Counter:\n    def __init__(self):\n        self.$=variable = {}\n\n    def add(self, key):\n        self.$=variable[key] += 1\n```"
    - "```c\nint count(int *$=variable, int n) {\n    int c = 0;\n    while (n--) if ($=variable[n] > $small) c++;\n    return c;\n}\n```"
    - "```python\ndef load(path):\n    f = open(path)\n    $=variable = []\n    for line in f.readlines():\n        $=variable.append(line.split(','))\n    return $=variable\n```"
    - "```sql\nSELECT name, COUNT(*) FROM $=variable WHERE amount > $large GROUP BY name ORDER BY 2 DESC;\n```"
  numbers: ["$small, $medium, $small, $medium", "$medium, $medium, $small, $large, $medium, $small"]
