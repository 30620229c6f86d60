# First words of the prompts that the model finishes itself. Model-written; the syntax is that of tasks.yaml.
version: 1
stems:
  questions:
    weight: 44
    templates: [What is, What is the, What are, What are the, What are some, What does, What do, What makes, What causes,
      What happens, What would happen if, What should I, What was, What were, What role, What kind of, "What's the",
      "What's a good", What is the difference between, What is the best way to, How do, How does, How does a, How do I,
      How do you, How can I, How can, How can a, How did, How is, How are, How would you, How should I, How many,
      How much, How long, Why is, Why are, Why do, Why does, Why did, Why do people, Who was, Who, When should I,
      When did, Where can I, Where do, Which, Which is better, Is it, Is it true that, Is there, Are there, Should I,
      Do, Does, Can, Can you, Can you explain, Can you help me, Can you suggest, Could you, In what ways]
  requests:
    weight: 24
    templates: [Explain, Explain how, Explain why, Explain the, Explain what, Describe, Describe a, Describe the,
      Describe how, Tell me about, Tell me, Give me, Give me a, Give me $count, List, List $count, Name $count, Suggest,
      Suggest a, Suggest $count, Recommend, Compare, Summarize the, Outline, Discuss, Define, Provide, Help me,
      Teach me, Plan a, Design a, Create a, Make a, Brainstorm, Come up with, Walk me through, Please, Imagine,
      Pretend you are, Convince me that, Share, Invent a]
  writing:
    weight: 12
    templates: [Write a, Write a short, Write an, Write a story about, Write a short story about a, Write a poem about,
      Write an email to, Write a letter to, Write a paragraph about, Write a dialogue between, Write a description of,
      Write a speech, Write a note, Write a review of, Draft a, Compose a, Tell me a story about]
  situations:
    weight: 12
    templates: [I, "I'm", "I'm a", "I'm planning", "I'm trying to", "I'm looking for", I need, I want to, I have, I have a,
      I just, I keep, I feel, "I've been", "I don't understand", My, My friend, My $relative, We, Our, "Hi! I"]
  code:
    weight: 8
    templates: [Write a Python function that, Write a Python function to, Write a $language function that,
      Write a $language program that, Write a Python class, Write a script that, Write a SQL query to, Implement a,
      "In $language, how do I", "In Python, what"]
slots:
  relative: [son, daughter, mother, father, partner, boss, neighbor, teacher, dog, cat, team]
