# The words and colours from which the embedded desktop's layouts are drawn.

colours: ['#c62828', '#1565c0', '#2e7d32', '#6a1b9a', '#d84315', '#00695c', '#283593', '#ad1457']
papers: ['#ffffff', '#f6f6f6', '#fbf8ef', '#f0f5fb', '#f2f8f2']
wallpapers: ['#9db8d2', '#b5c9b0', '#cdbfa8', '#b9b3cf', '#a9c7c7', '#c9c9c9']
titles: [Notes, Mail, Photos, Calendar, Orders, Music, Reports, Contacts]
buttons: [Save, Send, Apply, Next, Print, Delete, Cancel, Share, Retry, Upload, Submit, Skip]
remarks: [3 items, Ready, Page 2 of 9, Synced, No alerts, Draft, '12:40', Version 4.1, Online]
menus: [File, Edit, View, Tools, Format, Help]
entries: [Export, Rename, Archive, Sort, Refresh, Duplicate, Import, Preview, Merge, Protect]
ticks: [Notify me, Keep a copy, Urgent, Private]
# A form's fields, and what may be typed in each.
fields:
  Name: [Ada, Bruno, Chen, Dalia, Emil, Farah, Goran, Hana]
  City: [Lima, Oslo, Accra, Hanoi, Quito, Riga, Perth, Tunis]
  Team: [Sales, Design, Legal, Support, Finance, Research]
  Colour: [amber, teal, ivory, olive, coral, navy]
