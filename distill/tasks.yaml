# Templates of the built-in training prompts. Model-written.
# $slot draws from a slot here or in subjects.yaml; $=slot repeats one draw within a prompt; {a|b} picks one; $small,
# $medium and $large are numbers; $passage is an earlier answer of the model's.
version: 1
slots:
  explain: [Explain, Describe, Tell me about, Give me an overview of, Help me understand, Teach me about, Please explain,
    Write a short introduction to, "I'd like to learn about", Summarize the basics of]
  write: [Write, Write, Write, Compose, Draft, Please write, Create, I need, Give me, Help me write]
  count: [three, five, four, ten, "3", "5", "7", some, a few, six]
  style: ["", "", "", "", "", "", "", " Keep it short.", " Use simple words.", " Give an example.", " Use bullet points.",
    " Be detailed.", " Answer in one paragraph.", " Go step by step.", " Thanks!", " Use an analogy.", " Make it engaging."]
  coding_style: ["", "", "", "", " Explain how it works.", " Add comments.", " Include a few tests.", " Handle edge cases.",
    " Show an example of its use.", " What is its time complexity?", " Include a docstring.", " Avoid built-in helpers."]
  system: [You are a helpful assistant., You are a concise assistant. Answer briefly., You are an experienced $job.,
    "You are a friendly tutor who explains things step by step.", You are an expert programmer.]
tasks:
  knowledge:
    weight: 26
    templates:
      - $explain $subject.$style
      - "{Explain|Describe|How would you explain} $subject to $audience."
      - "{Explain|Describe} how {$science|$technology} {works|affects everyday life}{| in simple terms}."
      - "{What do we know about|What should I know about|Can you explain|What is meant by|Could you tell me about} $subject?$style"
      - "Why {do people care about|should we study|is it important to understand} $subject?"
      - "What {were the main causes of|were the consequences of|was daily life like during|can we learn from} $history?$style"
      - "{What is the difference between|What are the differences between|How would you compare} $pair?$style"
      - "{Compare and contrast|Compare|Explain the difference between} $pair.$style"
      - "What are the {pros and cons|advantages and disadvantages|benefits|risks|main challenges} of {$technology|$society}?$style"
      - "{List|Give me|Name|Share} $count {interesting facts|common misconceptions|key ideas|quiz questions} about {$subject|$place|the $animal}."
      - "Who was $person{?|, and why are they famous?| and what did they achieve?}"
      - "{Summarize the plot of|Discuss the main themes of|Write a review of|Describe the characters in} $book."
      - "How {might|will|could|does} $technology {change|affect|shape} {$society|the work of a $job|the future}?"
      - "What is the {connection|relationship} between $subject and $subject?"
      - "{Describe|Outline|Give a timeline of} the history of {$technology|$society|$place}."
      - "{What is|Tell me about} the {capital|climate|culture|population|cuisine|economy} of $place{?|.}"
      - "{How does a|Why does a|Where does a} $animal {find food|sleep|communicate|survive the winter|raise its young}?"
      - "Why {is the sky blue|do leaves change colour|do we dream|does ice float|is the sea salty|do prices rise|do we age|do stars twinkle|does bread rise|do we yawn|does metal rust}?$style"
      - "I'm {a $job|studying for an exam|writing a paper|just curious} and {keep hearing about|don't really get} $subject. {What are the essentials?|Where should I start?|What causes the confusion?}"
  advice:
    weight: 17
    templates:
      - "{How can I|How do I|What is the best way to|What should I do to|how do i} $goal?$style"
      - "{Give me|List|Suggest|What are} $count {tips|ways|strategies|steps|habits} to $goal."
      - "I {want|need|would like|am trying} to $goal{| but have little time| and $goal}. {Any advice?|Where do I begin?|Can you make me a plan?|What mistakes should I avoid?}"
      - "{Help, |Hi! Lately |So |I'm worried because }$trouble. {What should I do?|What could be the reason?|Any suggestions?|How do I handle this?}"
      - "{Plan|Suggest|Create an itinerary for} a {weekend|three-day|week-long|family|cheap} trip to $place.$style"
      - "What {should I see|should I pack for a holiday|are the best things to do|should I eat} in $place?"
      - "{How do I make|Give me a recipe for|What is an easy way to prepare|Walk me through making} $food{?|.}"
      - "I have $ingredient, $ingredient and $ingredient. What can I cook{| for dinner| in $medium minutes}?"
      - "{Create|Design|Make} a {weekly|30-day|simple|beginner's} {plan|schedule|checklist|routine} to help me $goal."
      - "{Brainstorm|Suggest|Come up with} $count {names|marketing ideas|slogans|features} for $product."
      - "{Recommend|Suggest} $count {books|films|activities|gifts|projects|hobbies} for {$audience|someone who likes $subject}."
      - "What {skills do I need|does it take|questions should I expect in an interview} to become a $job?"
  writing:
    weight: 17
    templates:
      - "$write a {short story|story|bedtime story|fairy tale|funny story|scene} about a $character who $plot."
      - "{Tell me a story about|Imagine|Write the opening of a novel about} a $character {in $place|and a $character}."
      - "$write a {poem|short poem|haiku|sonnet|song|limerick} about $theme."
      - "$write {an email|a letter|a short message|a formal email|a polite note} to $recipient to $purpose."
      - "$write {an essay|a blog post|a paragraph|a speech|a news article|an outline for a talk|a lesson plan} {on|about} $subject."
      - "$write {a product description|an advertisement|a review|a business plan|a press release|a social media post} for $product."
      - "$write a {dialogue|conversation|debate} between {a $job|a $character|$person} and {a student|a $character} about $subject."
      - "$write a {cover letter|job description|short biography|resume summary} for a $job{| with $small years of experience}."
      - "{Argue for|Argue against|Write a persuasive essay on|Give both sides of the debate on} {$society|$technology}."
      - "{Pretend you are|Act as|You are} {a $job|a $character|$person}. {Describe your day.|Introduce yourself.|Tell me about $subject.}"
      - "Describe {$theme|a morning in $place|a busy market|an abandoned house|a perfect day} {in vivid detail|using all five senses|in a few sentences}."
  language:
    weight: 4
    templates:
      - "{Translate into $tongue|Fix the grammar|Make this more formal|Rewrite this in three ways|What is the sentiment of this sentence}: \"$sentence\""
      - "{Hi!|Hello, how are you?|Good morning.|Who are you?|Hey there.} {What can you do?|Tell me a joke.|Can we chat about $subject?|}"
      - "{Return a JSON object|Make a Markdown table|Write a YAML file} {describing|with facts about} {$place|$person|$product|$pair}."
      - "What does the {word|expression} \"{resilient|break the ice|ubiquitous|irony|a blessing in disguise|pragmatic|serendipity}\" mean?$style"
  maths:
    weight: 9
    templates:
      - "$=name has $medium $=things and {buys|finds|gives away} $small more. How many $=things does $=name have now?$style"
      - "A {train|car|cyclist|ship} travels $large {km|miles} in $small hours. What is its average speed?{| Show your work.}"
      - "{Solve|Solve for x:|Find x if} {$small|$medium}x {+|-} $medium = $large.{| Explain each step.}"
      - "What is {$medium% of $large|$medium times $small|$large divided by $small|$large + $large|the mean of $numbers}?$style"
      - "Find the {derivative|integral|roots|minimum} of f(x) = {$small|}x^2 {+|-} {$medium|$small}x + $small."
      - "{Calculate|Find|What is} the {area|perimeter} of a {rectangle with sides $small and $medium|circle of radius $small|square of side $medium}."
      - "A shop sells $things at $small dollars each, with a $medium% discount. How much do $medium cost? Think step by step."
      - "A bag holds $small red and $medium blue marbles. What is the probability of drawing {a red one|two blue ones}?"
      - "$explain $maths.$style"
      - "If I invest $large dollars at $small% a year, how much will I have after $small years?"
      - "$name is $small years older than $name, and their ages add up to $medium. How old is each?"
      - "Prove that {the square root of 2 is irrational|there are infinitely many primes|the sum of two odd numbers is even}."
  code:
    weight: 27
    templates:
      - "{Write|Write|Create|Implement|Give me} a $language {function|function|program} that $routine.$coding_style"
      - "Write a Python function that $routine.$coding_style"
      - "{In|Using} $language, write {code|a function|a script} that $routine{| and then $routine}.$coding_style"
      - "{I need|Can you write|Show me} a {function|method|script} in $language {that|which} $routine.$coding_style"
      - "{Implement|Write|Build|Show how to implement} $structure in $language.$coding_style"
      - "How {do I|would you|can I} {implement|code} $structure in $language?"
      - "$explain $concept{| in $language| with a code example| for a beginner}."
      - "{What is the difference between|When should I choose between|Explain the difference between} $rivals?$style"
      - "{How do I|How can I|What's the simplest way to|Show me how to} $chore?"
      - "Write {a SQL|an SQL|a PostgreSQL} query that $query."
      - "{What does this code do?|Find the bug in this code.|Review this code.|Refactor this.|Convert this to $language.|Write unit tests for this.}\n\n$snippet"
      - "My $language program fails with $error. {What does it mean?|How do I fix it?|How can I debug it?}"
      - "What are {best practices for|common mistakes with|the benefits of} $concept?"
# Second turns of a conversation.
replies: ["Can you explain that in more detail?", Give me an example., Make it shorter., "Thanks! What else should I know?",
  "Why is that?", "Can you put that more simply?", "What are the drawbacks?", Please continue., "Are you sure? Check it again.",
  Show me another way to do it., "Great. Now tell me about $subject.", Summarize that as a list., "What should I do next?"]
# Tasks on a long passage.
passages:
  - "{Summarize|Give the main points of|Write a title and a summary for} the following text{| in two sentences}:\n\n$passage"
  - "$passage\n\n{Summarize the above.|What is this text about?|List the key points.|Write three questions about this passage.}"
  - "{Rewrite|Improve|Simplify|Proofread|Critique} this{| for $audience| in a formal tone}:\n\n$passage"
  - "Read the passage and answer the question.\n\n$passage\n\nQuestion: {What is the main idea?|Which details matter most, and why?}"
