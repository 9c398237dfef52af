// The reader's own rules, as case_rules.py gives them.

export const rules = JSON.parse(document.getElementById("case").dataset.rules);
